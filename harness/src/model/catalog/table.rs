//! The model table: a header line, then sorted `provider/model<TAB>json` lines.
//! A lookup is a binary search of the text, so it touches a few pages and parses one line.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::model::{Price, QuirkSettings, Reasoning};

/// Increment this when the meaning of a line changes, so that an earlier refresh is ignored.
const FORMAT_VERSION: u32 = 1;

/// The imported properties of one model.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ModelFacts {
    #[serde(rename = "window", skip_serializing_if = "Option::is_none")]
    pub context_window: Option<u64>,
    #[serde(rename = "output", skip_serializing_if = "Option::is_none")]
    pub output_cap: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub price: Option<Price>,
    #[serde(rename = "levels", skip_serializing_if = "Option::is_none")]
    pub reasoning_levels: Option<Vec<Reasoning>>,
    #[serde(rename = "images", skip_serializing_if = "Option::is_none")]
    pub accepts_images: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quirks: Option<QuirkSettings>,
}

#[derive(Serialize, Deserialize)]
struct Header<'a> {
    format: u32,
    source: &'a str,
    license: &'a str,
    version: &'a str,
    /// The XXH3 hash of the remaining lines.
    checksum: u64,
}

#[derive(Clone)]
pub struct ModelTable(Cow<'static, str>);

pub static EMBEDDED_TABLE: ModelTable = ModelTable(Cow::Borrowed(include_str!("models.tsv")));

impl ModelTable {
    /// Returns `None` if the file is missing, damaged, in another format, or older than the embedded table.
    pub fn load(path: &Path) -> Option<Self> {
        let table = Self(std::fs::read_to_string(path).ok()?.into());
        let header = table.parse_header()?;
        let is_intact = header.format == FORMAT_VERSION && header.checksum == xxh3_64(table.body().as_bytes());
        let is_usable = is_intact && !is_older_than_embedded(header.version);
        is_usable.then_some(table)
    }

    pub fn version(&self) -> &str {
        self.parse_header().map_or("", |header| header.version)
    }

    pub fn find_facts(&self, id: &str) -> Option<ModelFacts> {
        let json = self.seek(id).lines().next()?.strip_prefix(id)?.strip_prefix('\t')?;
        serde_json::from_str(json).ok()
    }

    /// Returns the names of the models of `provider`, sorted.
    pub fn list_models(&self, provider: &str) -> Vec<&str> {
        let prefix = format!("{provider}/");
        self.seek(&prefix).lines().map_while(|line| parse_id(line).strip_prefix(&prefix)).collect()
    }

    fn parse_header(&self) -> Option<Header<'_>> {
        serde_json::from_str(self.0.lines().next()?).ok()
    }

    fn body(&self) -> &str {
        self.0.split_once('\n').map_or("", |(_, body)| body)
    }

    /// Returns the text from the first line whose id is not less than `id`.
    fn seek(&self, id: &str) -> &str {
        let body = self.body();
        let (mut low, mut high) = (0, body.len());
        while low < high {
            let (before, after) = body.as_bytes().split_at(low.midpoint(high));
            let line_start = memchr::memrchr(b'\n', before).map_or(0, |index| index + 1);
            let line_end = memchr::memchr(b'\n', after).map_or(body.len(), |index| before.len() + index + 1);
            if parse_id(&body[line_start..line_end]) < id {
                low = line_end;
            } else {
                high = line_start;
            }
        }
        &body[low..]
    }
}

impl std::fmt::Debug for ModelTable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("ModelTable").field(&self.version()).finish()
    }
}

/// Returns the text of a table. The ids in `models` must contain no control character.
pub fn format_table(source: &str, version: &str, models: &BTreeMap<String, ModelFacts>) -> serde_json::Result<String> {
    let format_line = |(id, facts)| Ok(format!("{id}\t{}\n", serde_json::to_string(facts)?));
    let body: String = models.iter().map(format_line).collect::<serde_json::Result<_>>()?;
    let header = Header { format: FORMAT_VERSION, source, license: "MIT", version, checksum: xxh3_64(body.as_bytes()) };
    Ok(format!("{}\n{body}", serde_json::to_string(&header)?))
}

pub fn is_older_than_embedded(version: &str) -> bool {
    let parse = |version: &str| version.split(['.', '-']).map_while(|part| part.parse().ok()).collect::<Vec<u64>>();
    parse(version) < parse(EMBEDDED_TABLE.version())
}

fn parse_id(line: &str) -> &str {
    line.split_once('\t').map_or(line, |(id, _)| id)
}

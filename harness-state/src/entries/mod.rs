//! Prompt notes and memories. Each entry is a Markdown file, and the file stem is its id.

mod directory;
mod index;
mod watch;

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) use directory::EntryDirectory;
pub(crate) use index::extract_terms;
pub(crate) use watch::DirectoryWatcher;

use crate::front_matter::{ClosingFence, FrontMatter, normalize_text};
use crate::{Error, files, secrets};

pub const MAX_CONTENT_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A persistent instruction.
    Note,
    /// A fact.
    Memory,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Global,
    /// One repository, identified by its project key.
    Project(String),
    /// One session, identified by its id.
    Session(String),
    /// The `.memory/` directory under this root, which other contributors also write.
    Shared(PathBuf),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// The user wrote the entry.
    #[default]
    User,
    /// The planner wrote the entry at the user's request.
    Manual,
    Auto,
    Consolidate,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub id: String,
    pub kind: Kind,
    pub scope: Scope,
    pub version: u32,
    pub source: Source,
    pub evidence: Vec<String>,
    pub updated_at: Timestamp,
    /// The expiry time of a provisional entry.
    pub expires_at: Option<Timestamp>,
    pub content: String,
    pub path: PathBuf,
    /// The exact text of the file. A change is applied only if the file still has this text.
    pub text: String,
}

/// The content and metadata of an entry that is to be written.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    pub content: String,
    pub source: Source,
    pub evidence: Vec<String>,
    pub expires_at: Option<Timestamp>,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        if self == Self::Note { "note" } else { "memory" }
    }

    pub(crate) fn directory_name(self) -> &'static str {
        if self == Self::Note { "notes" } else { "memories" }
    }
}

impl Scope {
    /// Returns the project scope of `root`. All worktrees of a repository have the same scope.
    pub fn from_project_root(root: &std::path::Path) -> Self {
        let repository = files::find_linked_repository(root);
        let main_worktree = repository.as_deref().map(|git_directory| {
            if git_directory.ends_with(".git") {
                git_directory.parent().unwrap_or(git_directory)
            } else {
                git_directory
            }
        });
        Self::Project(files::compute_project_key(main_worktree.unwrap_or(root)))
    }

    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Global => "global",
            Self::Project(_) => "project",
            Self::Session(_) => "session",
            Self::Shared(_) => "repository",
        }
    }
}

impl Source {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Manual => "manual",
            Self::Auto => "auto",
            Self::Consolidate => "consolidate",
        }
    }
}

impl Draft {
    /// Returns the text of the entry's file. Fails if the content is empty or too long, or if the draft contains a
    /// secret.
    pub(crate) fn render(&self, version: u32) -> Result<String, Error> {
        let content = normalize_text(&self.content);
        if !(1..=MAX_CONTENT_BYTES).contains(&content.len()) {
            return Err(Error::Invalid("an entry holds 1 byte to 16 KiB of text; for more, name a file in it".into()));
        }
        for text in self.evidence.iter().chain([&content]) {
            secrets::reject_secrets(text)?;
        }
        let source = self.source.as_str();
        let evidence = serde_json::json!(self.evidence);
        let expires = self.expires_at.map(|time| format!("expires: {time:.0}\n")).unwrap_or_default();
        let digest = &files::compute_digest(content.as_bytes())[..8];
        Ok(format!(
            "---\nversion: {version}\nsource: {source}\nevidence: {evidence}\n{expires}digest: {digest}\n---\n{content}\n"
        ))
    }
}

impl Entry {
    /// Parses an entry's file, in which front matter is optional. Content that does not match the `digest` field was
    /// edited manually, and counts as a new version.
    pub fn parse(kind: Kind, scope: Scope, path: PathBuf, text: String, updated_at: Timestamp) -> Result<Self, String> {
        let normalized = normalize_text(&text);
        let front_matter = FrontMatter::parse(&normalized, ClosingFence::LinePrefix)
            .map_err(|error| error.to_string())?
            .unwrap_or(FrontMatter { header: "", body: &normalized });
        let content = front_matter.body;
        if content.is_empty() {
            return Err("it has no text".into());
        }
        // Other tools write the front matter of shared memories, so its fields may have other meanings.
        let is_shared = matches!(scope, Scope::Shared(_));
        let get_field = |name: &str| if is_shared { None } else { front_matter.get_field(name) };
        let version: u32 = get_field("version").unwrap_or("1").parse().map_err(|_| "its `version` is not a number")?;
        let source = get_field("source").map(|name| serde_json::from_value(name.to_lowercase().into()));
        let source = source.transpose().map_err(|_| "its `source` is not user, manual, auto or consolidate")?;
        let expires_at = get_field("expires").map(str::parse).transpose().map_err(|_| "its `expires` is not a time")?;
        let is_edited =
            get_field("digest").is_some_and(|digest| !files::compute_digest(content.as_bytes()).starts_with(digest));
        Ok(Self {
            id: path.file_stem().unwrap_or_default().to_string_lossy().into(),
            version: version.saturating_add(is_edited.into()),
            source: if is_edited { Source::User } else { source.unwrap_or_default() },
            evidence: get_field("evidence")
                .map(|list| serde_json::from_str(list).unwrap_or(vec![list.into()]))
                .unwrap_or_default(),
            expires_at: if is_edited { None } else { expires_at },
            content: content.into(),
            kind,
            scope,
            updated_at,
            path,
            text,
        })
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|time| time <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rendered_entries_round_trip_and_arbitrary_files_parse_without_panicking() {
        let parse_note = |text| Entry::parse(Kind::Note, Scope::Global, "a.md".into(), text, Timestamp::UNIX_EPOCH);
        for text in agentd_testkit::generate_mutations(
            &["A fact.\n---\nversion: 9\n", "---\nversion: 2\nsource: auto\nevidence: [\"é\"]\n---\nText"],
            2000,
        ) {
            assert!(parse_note(text.clone()).ok().is_none_or(|entry| !entry.content.is_empty()));
            let draft = Draft { content: text.clone(), evidence: vec![text], source: Source::Auto, expires_at: None };
            let entry = parse_note(draft.render(3).unwrap()).unwrap();
            assert_eq!(entry.content, normalize_text(&draft.content));
            assert_eq!(entry.evidence, draft.evidence);
            assert_eq!(entry.version, 3);
            assert_eq!(entry.source, draft.source);
        }
    }
}

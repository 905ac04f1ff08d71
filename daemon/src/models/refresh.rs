//! `agent models --refresh`: downloads the catalog's source package from an npm registry, and imports it.

use std::io::Read;
use std::time::Duration;

use agentd_harness::model::{CatalogImport, format_root_cause, http_client};
use agentd_harness::{BoxError, Workspace};
use agentd_proto::Home;
use flate2::read::GzDecoder;
use serde_json::Value;

use crate::{Error, ErrorKind, Result, files};

const DEFAULT_REGISTRY: &str = "https://registry.npmjs.org";
const DOWNLOAD_TIMEOUT: Duration = Duration::from_mins(2);
const MAX_DOWNLOAD_BYTES: usize = 32 << 20;
const MAX_UNPACKED_BYTES: u64 = 128 << 20;
const MAX_REDIRECTS: usize = 5;
/// Requests npm's abbreviated metadata, which is much smaller.
const ACCEPTED_TYPES: &str = "application/vnd.npm.install-v1+json, */*;q=0.8";

pub struct RefreshSummary {
    pub version: String,
    pub model_count: usize,
}

/// Replaces the refreshed table atomically. After a failure the previous table remains.
pub async fn refresh_catalog(home: &Home, workspace: &Workspace) -> Result<RefreshSummary> {
    let registry =
        workspace.get_variable("npm_config_registry").or_else(|| workspace.get_variable("NPM_CONFIG_REGISTRY"));
    let import = import_latest_version(registry.unwrap_or(DEFAULT_REGISTRY), workspace);
    let result = tokio::time::timeout(DOWNLOAD_TIMEOUT, import).await;
    let result = result.unwrap_or_else(|_| Err(format!("the download timed out after {DOWNLOAD_TIMEOUT:?}").into()));
    let (summary, table) = result.map_err(|cause| {
        ErrorKind::NotReady.with_message(format_args!(
            "cannot refresh the catalog from {}: {cause}; the catalog is unchanged. Check the network, or set \
             npm_config_registry to another registry",
            CatalogImport::PACKAGE
        ))
    })?;
    let path = crate::config::get_refreshed_table_path(home);
    files::replace_file(&path, table.as_bytes()).map_err(|error| Error::from_file_error(&path, error))?;
    Ok(summary)
}

async fn import_latest_version(registry: &str, workspace: &Workspace) -> Result<(RefreshSummary, String), BoxError> {
    let metadata_url = format!("{}/{}", registry.trim_end_matches('/'), CatalogImport::PACKAGE.replace('/', "%2f"));
    let metadata: Value = serde_json::from_slice(&download(metadata_url, workspace).await?)
        .map_err(|error| format!("the registry's response is not JSON ({error})"))?;
    let version = metadata["dist-tags"]["latest"].as_str().filter(|version| is_valid_version(version));
    let version = version.ok_or("the registry names no `latest` version")?.to_owned();
    let tarball_url = metadata["versions"][&version]["dist"]["tarball"].as_str();
    let tarball = download(tarball_url.ok_or("the registry names no tarball")?.into(), workspace).await?;
    let import = tokio::task::spawn_blocking(move || import_tarball(&tarball)).await?;
    let import = import.map_err(|error| format!("the tarball is invalid ({error})"))?;
    let table = import.format_table(&version)?;
    Ok((RefreshSummary { version, model_count: import.model_count() }, table))
}

fn is_valid_version(version: &str) -> bool {
    version.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-+".contains(&byte))
}

/// Follows redirects itself, because the shared client follows none and mirrors redirect to their storage.
async fn download(mut url: String, workspace: &Workspace) -> Result<Vec<u8>, BoxError> {
    for _ in 0..=MAX_REDIRECTS {
        let request = http_client(workspace, &url)?.get(&url).header("accept", ACCEPTED_TYPES);
        let mut response = request.send().await.map_err(|error| format_root_cause(&error.without_url()))?;
        if response.status().is_redirection()
            && let Some(location) = response.headers().get("location")
        {
            url = response.url().join(location.to_str()?)?.into();
            continue;
        }
        if !response.status().is_success() {
            return Err(format!("the registry answered HTTP {}", response.status()).into());
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_DOWNLOAD_BYTES {
                return Err(format!("the download exceeds {} MiB", MAX_DOWNLOAD_BYTES >> 20).into());
            }
        }
        return Ok(body);
    }
    Err(format!("the registry redirected more than {MAX_REDIRECTS} times").into())
}

fn import_tarball(tarball: &[u8]) -> Result<CatalogImport, BoxError> {
    let mut import = CatalogImport::default();
    let mut archive = tar::Archive::new(GzDecoder::new(tarball).take(MAX_UNPACKED_BYTES));
    for entry in archive.entries()? {
        let entry = entry?;
        let path = entry.path()?.to_string_lossy().into_owned();
        import.add_file(&path, entry)?;
    }
    // The decoder verifies gzip's checksum only at the end of the stream.
    let mut remainder = archive.into_inner();
    std::io::copy(&mut remainder, &mut std::io::sink())?;
    if remainder.limit() == 0 {
        return Err(format!("its content exceeds {} MiB", MAX_UNPACKED_BYTES >> 20).into());
    }
    Ok(import)
}

//! A session's environment. All variables are kept in memory, and only an allowlist is stored on disk.

use std::collections::BTreeSet;
use std::sync::Arc;

use agentd_harness::model::{Catalog, strip_url_credentials};
use agentd_harness::{Environment, Workspace};
use agentd_proto::{JOB_VARIABLE, SESSION_VARIABLE};
use parking_lot::Mutex;

use super::ModelChoice;
use crate::config::Settings;

/// The variables that a command needs to behave as in the user's shell. A trailing `*` matches any suffix.
const STORED_VARIABLES: &str = "PATH HOME USER LOGNAME SHELL TERM TMPDIR TZ LANG LANGUAGE LC_* EDITOR VISUAL SSH_AUTH_SOCK \
    DISPLAY WAYLAND_DISPLAY DBUS_SESSION_BUS_ADDRESS XDG_* AGENTD_HOME SSL_CERT_FILE SSL_CERT_DIR \
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy \
    CARGO_HOME CARGO_TARGET_DIR RUSTUP_HOME RUSTUP_TOOLCHAIN RUSTFLAGS GOPATH GOROOT GOBIN JAVA_HOME \
    NODE_PATH NVM_DIR PNPM_HOME VOLTA_HOME VIRTUAL_ENV CONDA_PREFIX PYENV_ROOT PYTHONPATH GEM_HOME \
    CC CXX CFLAGS LDFLAGS PKG_CONFIG_PATH LD_LIBRARY_PATH";

/// These variables describe the client's shell, and would prevent equal environments from being shared.
const TRANSIENT_VARIABLES: &[&str] = &["_", "PWD", "OLDPWD", "SHLVL", SESSION_VARIABLE, JOB_VARIABLE];

static POOL: Mutex<BTreeSet<Arc<Environment>>> = Mutex::new(BTreeSet::new());

/// Returns the variables of `env` that may be stored.
pub fn select_storable_variables(env: &Environment, settings: &Settings) -> Environment {
    let matches_pattern = |pattern: &str, name: &str| {
        pattern.strip_suffix('*').map_or(name == pattern, |prefix| name.starts_with(prefix))
    };
    let is_storable = |name: &str, value: &str| {
        let has_password = name.to_lowercase().ends_with("_proxy") && value.contains('@');
        settings.keep_env.iter().any(|pattern| matches_pattern(pattern, name))
            || !has_password && STORED_VARIABLES.split_whitespace().any(|pattern| matches_pattern(pattern, name))
    };
    let mut stored = select_provider_variables(env, &settings.build_catalog());
    stored.extend(
        env.iter().filter(|(name, value)| is_storable(name, value)).map(|(name, value)| (name.clone(), value.clone())),
    );
    stored
}

/// Returns the base URL and header variables, without secrets.
/// If a restart lost a base URL, the gateway's stored key would be sent to the vendor.
fn select_provider_variables(env: &Environment, catalog: &Catalog) -> Environment {
    let secret_names = catalog.secrets_in(&Workspace::new("/")).variables;
    let mut selected = Environment::new();
    for (provider, settings) in catalog.providers() {
        let header_variables = settings.header_variables().map(|variable| variable.name);
        for name in header_variables.chain(catalog.get_base_url_variable(provider)) {
            if let Some(value) = env.get(name)
                && !secret_names.iter().any(|secret_name| secret_name == name)
            {
                selected.insert(name.into(), strip_url_credentials(value));
            }
        }
    }
    selected
}

/// Returns the provider keys and header variables that `offered` has and the session lacks.
/// A key belongs to the server that its shell names, so it is supplied only if the session would send it there.
pub fn select_missing_credentials(
    session: &Workspace,
    model: &ModelChoice,
    offered: &Environment,
    catalog: &Catalog,
) -> Environment {
    let get_offered = |name: &str| offered.get(name).map(String::as_str).filter(|value| !value.is_empty());
    let mut supplied = Environment::new();
    for (provider, settings) in catalog.providers() {
        let has_key = settings.key_in(session).is_some();
        if let Some(variable) = catalog.get_base_url_variable(provider)
            && session.get_variable(variable) != get_offered(variable)
        {
            let Some(offered_url) = get_offered(variable) else { continue };
            let uses_provider = model.current.as_ref().is_some_and(|id| id.split('/').next() == Some(provider));
            // With a stored key or a key command, the session is already using the preset's URL.
            let is_connected = has_key || uses_provider && model.key_variable.is_none();
            let can_adopt_url = match session.get_variable(variable) {
                Some(url) => url == strip_url_credentials(offered_url),
                None => !is_connected && settings.key_variables().any(|name| get_offered(name).is_some()),
            };
            if !can_adopt_url {
                continue;
            }
            supplied.insert(variable.into(), offered_url.into());
        }
        let mut names: Vec<_> = settings.header_variables().map(|variable| variable.name).collect();
        if !has_key {
            names.extend(settings.key_variables());
        }
        names.retain(|name| session.get_variable(name).is_none());
        supplied.extend(names.into_iter().filter_map(|name| Some((name.into(), get_offered(name)?.into()))));
    }
    supplied
}

/// Returns a shared copy of `env`, so that sessions created from one shell use one allocation.
pub fn intern_environment(mut env: Environment) -> Arc<Environment> {
    env.retain(|name, _| !TRANSIENT_VARIABLES.contains(&name.as_str()));
    let mut pool = POOL.lock();
    pool.get(&env).cloned().unwrap_or_else(|| {
        let env = Arc::new(env);
        pool.insert(env.clone());
        env
    })
}

pub fn drop_unused_environments() {
    POOL.lock().retain(|env| Arc::strong_count(env) > 1);
}

//! A provider's `headers`, whose values can refer to variables as `${NAME}`.

use super::{CatalogError, ProviderSettings};
use crate::Workspace;
use crate::model::{ApiKey, Secrets};

/// A variable that a header refers to.
#[derive(Clone, Copy, Debug)]
pub struct HeaderVariable<'a> {
    /// The variable's name.
    pub name: &'a str,
    /// Whether the header's name or the variable's suggests a credential.
    pub is_secret: bool,
}

impl ProviderSettings {
    /// The variables that `headers` refers to.
    pub fn header_variables(&self) -> impl Iterator<Item = HeaderVariable<'_>> {
        self.headers.iter().flat_map(|(header, template)| {
            let references = std::iter::successors(split_reference(template), |(_, _, rest)| split_reference(rest));
            references.map(|(_, name, _)| HeaderVariable {
                name,
                is_secret: Secrets::is_secret_name(header) || Secrets::is_secret_name(name),
            })
        })
    }

    /// The credentials that are written in `headers` literally, without a scheme such as `Bearer`.
    pub(super) fn literal_header_secrets(&self) -> impl Iterator<Item = ApiKey> {
        let headers = self.headers.iter();
        let secrets = headers.filter(|(name, value)| Secrets::is_secret_name(name) && split_reference(value).is_none());
        secrets.filter_map(|(_, value)| value.split_whitespace().last()).map(ApiKey::new)
    }

    pub(super) fn expand_headers(
        &self,
        provider: &str,
        workspace: &Workspace,
    ) -> Result<Vec<(String, ApiKey)>, CatalogError> {
        let mut headers = Vec::new();
        for (header, template) in &self.headers {
            let mut value = String::new();
            let mut remainder = template.as_str();
            while let Some((literal, variable, rest)) = split_reference(remainder) {
                value += literal;
                value += workspace.get_variable(variable).ok_or_else(|| CatalogError::MissingHeaderVariable {
                    provider: provider.into(),
                    header: header.clone(),
                    variable: variable.into(),
                })?;
                remainder = rest;
            }
            headers.push((header.clone(), ApiKey::new(&(value + remainder))));
        }
        Ok(headers)
    }
}

/// Splits `template` at its first `${NAME}` into the text before, the name, and the text after.
fn split_reference(template: &str) -> Option<(&str, &str, &str)> {
    let (literal, rest) = template.split_once("${")?;
    let (name, rest) = rest.split_once('}')?;
    Some((literal, name, rest))
}

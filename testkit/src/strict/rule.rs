//! A request rule with its source, and the checks that several providers share.

use std::fmt::{self, Display};

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub name: &'static str,
    pub source: &'static str,
}

#[derive(Debug)]
pub struct Violation {
    pub rule: Rule,
    pub detail: String,
}

pub type CheckResult = Result<(), Violation>;

/// Defines a constant for each rule, and `RULES`, which lists them.
macro_rules! define_rules {
    ($($(#[$attribute:meta])* $constant:ident = $name:literal, $source:literal;)+) => {
        $($(#[$attribute])* pub const $constant: super::Rule = super::Rule { name: $name, source: $source };)+
        pub const RULES: &[super::Rule] = &[$($constant),+];
    };
}
pub(super) use define_rules;

/// Returns a violation of `$rule`, with the formatted detail, unless `$condition` is true.
macro_rules! require {
    ($rule:expr, $condition:expr, $($detail:tt)+) => {{
        let is_satisfied: bool = $condition;
        if !is_satisfied {
            return Err($rule.build_violation(format!($($detail)+)));
        }
    }};
}
pub(super) use require;

impl Rule {
    pub(super) fn build_violation(self, detail: String) -> Violation {
        Violation { rule: self, detail }
    }

    /// `allowed_fields` is separated by whitespace.
    pub(super) fn check_fields(self, object: &Value, allowed_fields: &str) -> CheckResult {
        for field in object.as_object().into_iter().flat_map(|fields| fields.keys()) {
            require!(self, contains_word(allowed_fields, field), "unknown field `{field}`");
        }
        Ok(())
    }

    /// Accepts an absent `value`, or one of `allowed_values`, which is separated by whitespace.
    pub(super) fn check_option(self, value: &Value, allowed_values: &str) -> CheckResult {
        let is_allowed = value.is_null() || contains_word(allowed_values, get_string(value));
        require!(self, is_allowed, "expected one of [{allowed_values}], got {value}");
        Ok(())
    }

    /// Accepts 1 to `max_length` ASCII letters, digits and characters of `punctuation`.
    pub(super) fn check_identifier(self, identifier: &str, punctuation: &str, max_length: usize) -> CheckResult {
        let is_valid = (1..=max_length).contains(&identifier.len())
            && identifier.chars().all(|character| character.is_ascii_alphanumeric() || punctuation.contains(character));
        require!(self, is_valid, "expected 1 to {max_length} of [a-zA-Z0-9{punctuation}], got `{identifier}`");
        Ok(())
    }

    pub(super) fn check_unique(self, ids: &[&str]) -> CheckResult {
        for (index, id) in ids.iter().enumerate() {
            require!(self, !ids[..index].contains(id), "duplicate id `{id}`");
        }
        Ok(())
    }

    /// Requires exactly one result for each call, in any order.
    pub(super) fn check_pairing(self, mut call_ids: Vec<&str>, mut result_ids: Vec<&str>) -> CheckResult {
        call_ids.sort_unstable();
        result_ids.sort_unstable();
        require!(self, call_ids == result_ids, "the calls are {call_ids:?}, but the results are {result_ids:?}");
        Ok(())
    }

    /// Accepts an absent `value`, or an integer from `min` to `max`.
    pub(super) fn check_range(self, value: &Value, min: u64, max: u64) -> CheckResult {
        let is_in_range = value.is_null() || value.as_u64().is_some_and(|number| (min..=max).contains(&number));
        require!(self, is_in_range, "expected {min} to {max}, got {value}");
        Ok(())
    }
}

impl Display for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}: {} (source: {})", self.rule.name, self.detail, self.rule.source)
    }
}

pub fn contains_word(words: &str, expected: &str) -> bool {
    words.split_whitespace().any(|word| word == expected)
}

/// Returns an empty slice if `value` is not an array.
pub fn get_array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Returns an empty string if `value` is not a string.
pub fn get_string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the string `field` of each element of `items` whose `type` is `item_type`.
pub fn collect_strings<'a>(items: &'a [Value], item_type: &str, field: &str) -> Vec<&'a str> {
    items.iter().filter(|item| item["type"] == item_type).map(|item| get_string(&item[field])).collect()
}

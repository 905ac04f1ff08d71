//! Token prices, and the cost of a request.

use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use crate::Usage;

/// US dollars for a million tokens.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Price {
    /// Input that was not cached.
    #[serde(deserialize_with = "deserialize_rate")]
    pub input: f64,
    /// Output, reasoning included.
    #[serde(deserialize_with = "deserialize_rate")]
    pub output: f64,
    /// Input read from the cache; the default is `input`.
    #[serde(default, deserialize_with = "deserialize_optional_rate", skip_serializing_if = "Option::is_none")]
    pub cached: Option<f64>,
    /// Input written to the cache; the default is `input`.
    #[serde(default, deserialize_with = "deserialize_optional_rate", skip_serializing_if = "Option::is_none")]
    pub cache_written: Option<f64>,
    /// The prices of larger requests.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tiers: Vec<PriceTier>,
}

/// The price of a whole request whose input exceeds a threshold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PriceTier {
    /// The threshold, which counts cached input too.
    pub above_input_tokens: u64,
    /// The price above the threshold.
    pub price: Price,
}

impl Price {
    /// Returns the cost of one request in US dollars.
    pub(super) fn compute_cost(&self, usage: &Usage) -> f64 {
        let exceeded_tiers = self.tiers.iter().filter(|tier| usage.input > tier.above_input_tokens);
        let price = exceeded_tiers.max_by_key(|tier| tier.above_input_tokens).map_or(self, |tier| &tier.price);
        let uncached_tokens = usage.input.saturating_sub(usage.cached).saturating_sub(usage.cache_written);
        let charges = [
            (uncached_tokens, price.input),
            (usage.cached, price.cached.unwrap_or(price.input)),
            (usage.cache_written, price.cache_written.unwrap_or(price.input)),
            (usage.output, price.output),
        ];
        charges.iter().map(|(tokens, rate)| *tokens as f64 * rate.max(0.0)).sum::<f64>() / 1e6
    }
}

fn deserialize_rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    validate_rate(f64::deserialize(deserializer)?)
}

fn deserialize_optional_rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    Option::deserialize(deserializer)?.map(validate_rate).transpose()
}

fn validate_rate<E: Error>(rate: f64) -> Result<f64, E> {
    if rate >= 0.0 {
        Ok(rate)
    } else {
        Err(E::custom(format_args!("invalid `price`: expected a number of at least 0, got {rate}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tier_prices_the_whole_request_once_its_threshold_is_exceeded() {
        let tier_price = Price { input: 2.0, output: 4.0, cached: Some(1.0), ..Price::default() };
        let tiers = vec![PriceTier { above_input_tokens: 1_000_000, price: tier_price }];
        let price = Price { input: 1.0, output: 1.0, tiers, ..Price::default() };
        let usage = Usage { input: 1_000_000, output: 1_000_000, ..Usage::default() };
        assert_eq!(price.compute_cost(&usage), 2.0);
        assert_eq!(price.compute_cost(&Usage { input: 2_000_000, cached: 1_000_000, ..usage }), 7.0);
    }
}

//! Verifies an OpenID Connect ID token (OpenID Connect Core 1.0, section 3.1.3.7).

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jiff::Timestamp;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents};
use serde::Deserialize;
use serde_json::Value;

const MAX_CLOCK_SKEW_SECONDS: f64 = 120.0;

/// A JSON Web Key Set.
#[derive(Deserialize)]
pub struct KeySet {
    keys: Vec<Value>,
}

pub struct ExpectedClaims<'a> {
    pub issuer: &'a str,
    pub client_id: &'a str,
    pub nonce: &'a str,
}

pub struct Identity {
    pub subject: String,
    pub email: Option<String>,
}

/// The error says which check failed.
pub fn verify_id_token(token: &str, key_set: &KeySet, expected: &ExpectedClaims) -> Result<Identity, String> {
    let malformed = "it is not a signed JWT";
    let (signed_part, signature) = token.rsplit_once('.').ok_or(malformed)?;
    let (header, claims) = signed_part.split_once('.').ok_or(malformed)?;
    let header = decode_json(header).ok_or(malformed)?;
    let claims = decode_json(claims).ok_or(malformed)?;
    let signature = decode_base64(signature).ok_or(malformed)?;

    if header["alg"] != "RS256" {
        return Err(format!("expected `alg` RS256, got {}", header["alg"]));
    }
    let mut candidates = key_set.keys.iter().filter(|key| header["kid"].is_null() || key["kid"] == header["kid"]);
    if !candidates.any(|key| verify_signature(key, signed_part, &signature).is_some()) {
        return Err("its signature matches none of the server's keys".into());
    }
    if claims["iss"].as_str().map(|issuer| issuer.trim_end_matches('/')) != Some(expected.issuer) {
        return Err(format!("expected `iss` {}, got {}", expected.issuer, claims["iss"]));
    }
    let audiences = claims["aud"].as_array().map_or(std::slice::from_ref(&claims["aud"]), Vec::as_slice);
    if !audiences.iter().any(|audience| audience == expected.client_id) {
        return Err(format!("expected `aud` {}, got {}", expected.client_id, claims["aud"]));
    }
    if !claims["azp"].is_null() && claims["azp"] != expected.client_id {
        return Err(format!("expected `azp` {}, got {}", expected.client_id, claims["azp"]));
    }
    let now = Timestamp::now().as_second() as f64;
    if claims["exp"].as_f64().is_none_or(|expiry| expiry + MAX_CLOCK_SKEW_SECONDS < now) {
        return Err(format!("`exp` {} is in the past; check this machine's clock", claims["exp"]));
    }
    if claims["nonce"] != expected.nonce {
        return Err("its `nonce` is not the one that this attempt sent".into());
    }
    let subject = claims["sub"].as_str().ok_or("it has no `sub` claim")?;
    Ok(Identity { subject: subject.into(), email: claims["email"].as_str().map(Into::into) })
}

fn verify_signature(key: &Value, signed_part: &str, signature: &[u8]) -> Option<()> {
    let key = RsaPublicKeyComponents { n: decode_base64(key["n"].as_str()?)?, e: decode_base64(key["e"].as_str()?)? };
    key.verify(&RSA_PKCS1_2048_8192_SHA256, signed_part.as_bytes(), signature).ok()
}

fn decode_base64(text: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok()
}

fn decode_json(text: &str) -> Option<Value> {
    serde_json::from_slice(&decode_base64(text)?).ok()
}

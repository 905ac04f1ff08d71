//! Signs ID tokens. The key is a fixture that protects nothing, because ring cannot generate an RSA key.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::rand::SystemRandom;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair, RsaPublicKeyComponents};
use serde_json::{Value, json};

use super::Fault;

const KEY_ID: &str = "test-key";

fn load_key_pair() -> RsaKeyPair {
    RsaKeyPair::from_pkcs8(include_bytes!("test_signing_key.der")).unwrap()
}

pub fn build_key_set() -> Value {
    let key = RsaPublicKeyComponents::<Vec<u8>>::from(load_key_pair().public());
    let [modulus, exponent] = [key.n, key.e].map(|bytes| BASE64_URL_SAFE_NO_PAD.encode(bytes));
    json!({ "keys": [{ "kty": "RSA", "alg": "RS256", "use": "sig", "kid": KEY_ID, "n": modulus, "e": exponent }] })
}

pub fn sign_id_token(mut claims: Value, fault: Option<&Fault>) -> String {
    let mut header = json!({ "alg": "RS256", "kid": KEY_ID });
    match fault {
        Some(Fault::IdTokenClaim(name, value)) => claims[name] = value.clone(),
        Some(Fault::IdTokenAlgorithm(name)) => header["alg"] = json!(name),
        _ => {}
    }
    let signed_part = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let key_pair = load_key_pair();
    let mut signature = vec![0; key_pair.public().modulus_len()];
    key_pair.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed_part.as_bytes(), &mut signature).unwrap();
    if fault == Some(&Fault::IdTokenSignature) {
        signature[100] ^= 1;
    }
    format!("{signed_part}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

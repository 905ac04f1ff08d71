use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::*;

fn build_engine(text: &str) -> Engine {
    let (file, problems) = PolicyFile::parse(Path::new("h.json"), text).unwrap();
    assert_eq!(problems, []);
    Engine::new(file.policies)
}

fn is_match(pattern: &str, text: &str) -> bool {
    Pattern::new(pattern).unwrap().is_match(text, Instant::now() + Duration::from_secs(60)).unwrap()
}

#[test]
fn patterns_have_javascript_semantics() {
    for (pattern, matching_text, other_text) in [
        (r"rm(?! -i)\b", "rm -i a; rm b", "rm -i"),
        (r"(?<=git )push", "git push", "hg push"),
        (r"(?<!-)width", "a width", "max-width"),
        (r#"(?<q>['"]).*\k<q>"#, "'a'", "'a\""),
        (r"(a|b)\1", "bb", "ab"),
        (r"^\d+$", "12", "١٢"),
        (r"\bé", "aé", " é"),
        (r"a[^]b", "a\nb", "ab"),
        (r"a.b", "aéb", "a\rb"),
        (r"fn() {x}", "fn {x}", "fn x"),
        (r"[[&&\w-.]{3}\/\<", "[&-/<", "[&+/<"),
        (r"[+--]", ",", "."),
        (r"x$", "x", "x\n"),
    ] {
        assert!(is_match(pattern, matching_text), "{pattern}");
        assert!(!is_match(pattern, other_text), "{pattern}");
    }
}

#[test]
fn exceeding_the_match_limit_blocks_but_a_large_ordinary_call_stays_within_it() {
    let build_observe_engine = |pattern: &str| {
        Engine::new([Policy { pattern: Some(pattern.into()), action: Action::Observe, ..Policy::default() }])
    };
    let matches =
        build_observe_engine(r"^(a|a(?=a)|aa)*(?=b)").find_matches("bash", &json!({ "command": "a".repeat(60) }));
    assert_eq!(matches[0].action, Action::Block);
    assert!(matches[0].reason.contains("limit"));
    assert_eq!(
        build_observe_engine(r"\bwidth(?!:)")
            .find_matches("write", &json!({ "content": "width: 1; and so on\n".repeat(5000) })),
        []
    );
}

#[test]
fn built_in_policies_match_executed_commands_but_not_mentions() {
    let engine = build_engine(include_str!("built-in.json"));
    let is_matched = |command: &str| !engine.find_matches("bash", &json!({ "command": command })).is_empty();
    for command in [
        "npm login",
        "cd \"a b\" && sudo /usr/bin/pnpm adduser --scope x",
        "# don't wait\nCI=1 yarn npm logout",
        "npm --registry https://r.example login",
        "bash -c 'npm login'",
        "npm publish --otp 123456",
        "npm publish --otp=$(cat /tmp/code)",
        "while [ ! -f /tmp/otp ]; do sleep 1; done",
        "echo 123456 > /tmp/npm-otp.txt",
        "cat otp.txt",
        "npx npm login",
        "npm login && ls",
        "read -p \"Enter OTP: \" code",
        "echo 'Please paste your OTP here'",
    ] {
        assert!(is_matched(command), "{command}");
    }
    for command in [
        "npm run login",
        "pnpm --filter login build",
        "npm -w login test",
        "npm login --help",
        "cat docs/2fa.txt",
        "npm --silent run logout",
        "npm install login-form otp",
        "npm test -- login",
        "echo npm login",
        "git commit -m 'Document it; npm login is manual'",
        "grep -rE \"a|npm login\" docs",
        "cat > README.md <<EOF\nnpm login\nEOF",
        "ls # then; npm login",
        "cat src/otp.rs docs/otp.md",
        "cargo test otp && mkdir src/otp",
        "grep -n -- --otp README.md",
        "git commit -m 'Never cat otp.txt'",
    ] {
        assert!(!is_matched(command), "{command}");
    }
}

#[test]
fn the_example_blocks_new_fixed_widths_in_ui_files_only() {
    let engine = build_engine(include_str!("../../../examples/ui-width.harness.json"));
    let is_blocked = |path: &str, content: &str| {
        !engine.find_matches("write", &json!({ "path": path, "content": content })).is_empty()
    };
    assert!(
        ["a{width:100px}", "min-width: 1200.5px", "{ minWidth: '480px' }", "w-[320px]"]
            .iter()
            .all(|text| is_blocked("a.tsx", text))
    );
    assert!(
        !["width: 99px", "max-width: 900px", "width: 100%", "@media (min-width: 600px)"]
            .iter()
            .any(|text| is_blocked("a.css", text))
    );
    assert!(!is_blocked("notes.md", "width: 300px"));
    let check_edit = |old, new| {
        engine.find_matches("edit", &json!({ "path": "a.css", "edits": [{ "oldText": old, "newText": new }] }))
    };
    assert!(check_edit("width: 300px", "width: auto").is_empty());
    assert!(!check_edit("width: auto", "width: 300px").is_empty());
}

#[test]
fn no_file_or_call_panics_or_hangs_the_engine() {
    const FRAGMENTS: &[&str] = &[
        "a", "é", "\\", "(", ")", "(?=", "(?<!", "(?!", "(?<n>", "\\k<n>", "\\1", "[", "]", "^", "$", "-", "*", "+",
        "?", "{", "}", "{2,}", "{999}", "|", ".", "\\b", "\\B", "\\d", "\\u", "\\x4", "\\p{", "(a*)*", "(?:.|a)+",
        "\n",
    ];
    let mut rng = fastrand::Rng::with_seed(11);
    let mut compiled_count = 0;
    for _ in 0..1500 {
        let mut generate_text = |max_fragments| {
            (0..rng.usize(..max_fragments)).map(|_| FRAGMENTS[rng.usize(..FRAGMENTS.len())]).collect::<String>()
        };
        let pattern = generate_text(7);
        let required = generate_text(3);
        let text = generate_text(40) + &"a".repeat(30);
        let mut policy = json!({ "name": "p", "pattern": pattern, "require": { "pattern": required } });
        if rng.u8(..4) == 0 {
            let values = [Value::Null, json!(1), json!([]), json!([[""]]), json!({}), json!("")];
            policy[*rng.choice(&["name", "tools", "paths", "patterns", "require", "action", "x"]).unwrap()] =
                rng.choice(values).unwrap();
        }
        let mut file =
            json!({ "policies": [policy], "skillPrompts": { "s": { "prompt": "p", "userMessagePattern": pattern } } })
                .to_string();
        if rng.u8(..5) == 0 {
            file.remove(file.floor_char_boundary(rng.usize(..file.len())));
        }
        if let Ok((file, _)) = PolicyFile::parse(Path::new("h.json"), &file) {
            compiled_count += file.policies.len();
            assert!(
                Engine::new(file.policies).find_matches("bash", &json!({ "a": [text, { "b": 1 }], "": null })).len()
                    <= 1
            );
        }
    }
    assert!(compiled_count > 100);
    assert!(PolicyFile::parse(Path::new("h.json"), &"[".repeat(100_000)).is_err());
}

//! A seeded mutation fuzzer that generates input for property tests.

const FRAGMENTS: [&str; 32] = [
    "\"",
    "'",
    "\\",
    ",",
    ";",
    ":",
    "{",
    "}",
    "[",
    "]",
    "<",
    ">",
    "*",
    "`",
    "|",
    "#",
    "$",
    "/",
    "-",
    "---",
    " ",
    "\t",
    "\n",
    "\r\n",
    "\0",
    "\x1b[2J",
    "\u{feff}",
    "é",
    "日",
    "0",
    "18446744073709551615",
    "null",
];

/// Returns `count` strings, each one of `samples` with up to three random deletions, duplications or insertions.
/// The seed is fixed, so every run gets the same strings.
pub fn generate_mutations(samples: &[&str], count: usize) -> impl Iterator<Item = String> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(move |_| {
        let mut characters: Vec<char> = samples[random.usize(..samples.len())].chars().collect();
        for _ in 0..random.usize(..4) {
            let start = random.usize(..=characters.len());
            let end = random.usize(start..=characters.len().min(start + 8));
            let replacement = match random.u8(..3) {
                0 => Vec::new(),
                1 => characters[start..end].repeat(2),
                _ => FRAGMENTS[random.usize(..FRAGMENTS.len())].chars().collect(),
            };
            characters.splice(start..end, replacement);
        }
        characters.into_iter().collect()
    })
}

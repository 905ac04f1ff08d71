//! Detects content that is not UTF-8 text, and the changes that would damage it.

use std::ops::Range;

pub(super) const BOM: &[u8] = b"\xef\xbb\xbf";
pub(super) const BINARY_CAUSE: &str = "it is binary, or text in an encoding other than UTF-8";
/// The length of the prefix that is searched for a NUL byte.
const HEADER_BYTES: usize = 8 << 10;

/// Whether `content`, which is a file or its prefix, is binary. That includes UTF-16.
pub(super) fn is_binary(content: &[u8]) -> bool {
    content[..content.len().min(HEADER_BYTES)].contains(&0)
}

pub(super) fn is_utf8(content: &[u8]) -> bool {
    str::from_utf8(content).is_ok()
}

/// Fails if replacing `range` of `content`, which is not UTF-8, with `new_text` could corrupt its encoding.
pub(super) fn check_replacement(content: &[u8], range: Range<usize>, new_text: &str) -> Result<(), String> {
    let (prefix, old_text) = (&content[..range.start], &content[range]);
    // If non-ASCII text matched, this part of the file is UTF-8.
    if old_text.is_ascii()
        && let Some(character) = new_text.chars().find(|character| !character.is_ascii())
    {
        return Err(format!(
            "would add `{character}` as UTF-8, but the file is not UTF-8; use only ASCII, or convert the file with \
             `iconv` first"
        ));
    }
    // In Shift JIS, GBK and Big5, the second byte of a character can be an ASCII byte from `@` upwards.
    let may_split_character =
        prefix != BOM && prefix.last().is_some_and(|byte| !byte.is_ascii()) && old_text[0] >= b'@';
    if may_split_character && new_text.as_bytes().first() != old_text.first() {
        return Err("may start inside a multibyte character, as the file is not UTF-8; start oldText later, or \
                    convert the file with `iconv` first"
            .into());
    }
    Ok(())
}

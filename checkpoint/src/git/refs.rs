//! Packed refs. A checkpoint holds every ref as a loose file, so that `git gc` changes no ref.

/// Returns the name and the loose file content of each ref in a `packed-refs` file.
pub(crate) fn parse_packed_refs(bytes: &[u8]) -> impl Iterator<Item = (&[u8], Vec<u8>)> {
    let refs = bytes.split(|byte| *byte == b'\n').filter_map(split_line);
    refs.map(|(object_id, name)| (name, [object_id, b"\n"].concat()))
}

/// Returns `bytes` without the refs that `is_removed` selects.
pub(crate) fn remove_packed_refs(bytes: &[u8], is_removed: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    let mut output = Vec::new();
    let mut is_skipping = false;
    for line in bytes.split_inclusive(|byte| *byte == b'\n') {
        // A line that starts with `^` belongs to the tag before it.
        if !line.starts_with(b"^") {
            is_skipping = split_line(line.trim_ascii_end()).is_some_and(|(_, name)| is_removed(name));
        }
        if !is_skipping {
            output.extend(line);
        }
    }
    output
}

/// A tool can write the file, and the name becomes a path, so a name that could leave `refs` is rejected.
fn split_line(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (object_id, rest) = line.split_at(line.iter().position(|byte| *byte == b' ')?);
    let name = &rest[1..];
    let is_valid_component =
        |component: &[u8]| !component.is_empty() && component[0] != b'.' && !component.contains(&0);
    (name.starts_with(b"refs/") && name.split(|byte| *byte == b'/').all(is_valid_component))
        .then_some((object_id, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removed_tag_takes_its_peeled_line_with_it() {
        let packed = b"# pack-refs\naa refs/heads/a\nbb refs/tags/t\n^cc\ndd refs/tags/u\n";
        let remaining = remove_packed_refs(packed, |name| name == b"refs/tags/t");
        assert_eq!(remaining, b"# pack-refs\naa refs/heads/a\ndd refs/tags/u\n");
    }

    #[test]
    fn a_name_that_leaves_the_refs_directory_is_ignored() {
        assert_eq!(parse_packed_refs(b"aa refs/../../../x\naa /etc/x\n").count(), 0);
    }
}

//! Completion candidates for the draft's `@path`: prefix matches, or else fuzzy matches.

const MAX_FUZZY_MATCHES: usize = 50;

/// Each candidate ends with its delimiter: a slash for a directory, or a space for a file.
#[derive(Default)]
pub struct PathCompleter {
    /// The end of the draft that a candidate replaces.
    pub replaced_suffix: String,
    pub candidates: Vec<String>,
    typed_path: Option<String>,
    /// The typed directory and its cached listing.
    directory: Option<(String, Vec<String>)>,
    /// The cached paths under the working directory that git does not ignore.
    tree: Option<Vec<String>>,
}

impl PathCompleter {
    /// Updates the candidates for `typed_path`. `list_files` lists one directory, or the whole tree for `None`. It is
    /// called only when the typed directory changes, or when fuzzy matching is first needed.
    pub async fn update_candidates(
        &mut self,
        typed_path: Option<String>,
        list_files: impl AsyncFn(Option<String>) -> Vec<String>,
    ) {
        if typed_path == self.typed_path {
            return;
        }
        let Some(typed_path) = typed_path else { return *self = Self::default() };
        let (directory, name_prefix) = typed_path.split_at(typed_path.rfind('/').map_or(0, |index| index + 1));
        let names = match self.directory.take().filter(|(cached_directory, _)| cached_directory == directory) {
            Some((_, names)) => names,
            None => append_delimiters(list_files(Some(directory.into())).await),
        };
        let prefix_matches = names
            .iter()
            .filter(|name| name.starts_with(name_prefix) && name.starts_with('.') == name_prefix.starts_with('.'));
        self.replaced_suffix = name_prefix.into();
        self.candidates = prefix_matches.filter(|name| *name != name_prefix).cloned().collect();
        self.directory = Some((directory.into(), names));
        if self.candidates.is_empty()
            && !name_prefix.is_empty()
            && !typed_path.contains(' ')
            && !typed_path.starts_with(['/', '~'])
        {
            let tree = match self.tree.take() {
                Some(tree) => tree,
                None => append_delimiters(list_files(None).await),
            };
            self.candidates = find_fuzzy_matches(self.tree.insert(tree), &typed_path);
            self.replaced_suffix.clone_from(&typed_path);
        }
        self.typed_path = Some(typed_path);
    }
}

fn append_delimiters(names: Vec<String>) -> Vec<String> {
    names.into_iter().map(|name| if name.ends_with('/') { name } else { name + " " }).collect()
}

/// Ranks matches in this order: file name prefix, file name substring, path substring, path subsequence.
fn find_fuzzy_matches(paths: &[String], typed_path: &str) -> Vec<String> {
    let typed_path = typed_path.to_lowercase();
    let rank_path = |path: &str| {
        let path = path.to_lowercase();
        let name = path.trim_end_matches('/').rsplit('/').next()?;
        let mut characters = path.chars();
        if !typed_path.chars().all(|expected| characters.any(|character| character == expected)) {
            return None;
        }
        Some((!name.starts_with(&typed_path), !name.contains(&typed_path), !path.contains(&typed_path), path.len()))
    };
    let mut ranked = Vec::from_iter(paths.iter().filter_map(|path| Some((rank_path(path)?, path))));
    ranked.sort();
    ranked.into_iter().take(MAX_FUZZY_MATCHES).map(|(_, path)| path.clone()).collect()
}

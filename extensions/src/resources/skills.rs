//! Skills in the Agent Skills format: a directory with a `SKILL.md` that has a name and a description.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use agentd_harness::{Section, Workspace};

use super::document::Document;

/// The maximum depth of nested skill directories.
const MAX_DEPTH: usize = 3;
const MAX_DESCRIPTION_CHARS: usize = 1024;

pub struct Skill {
    pub description: String,
    pub path: PathBuf,
    body: String,
    /// True if the skill is hidden from the model, so that only the user can invoke it.
    is_user_only: bool,
}

/// Returns the skills by name. If two skills have the same name, the one in the earlier search directory takes
/// precedence.
pub fn find_skills(user_dir: &Path, workspace: &Workspace, problems: &mut Vec<String>) -> BTreeMap<String, Skill> {
    let root = workspace.project_root();
    let mut directories = vec![root.join(".agent/skills")];
    directories.extend(
        workspace
            .map_cwd_to_project()
            .ancestors()
            .take_while(|ancestor| ancestor.starts_with(root))
            .map(|ancestor| ancestor.join(".agents/skills")),
    );
    directories.extend([user_dir.join("skills"), workspace.resolve_path("~/.agents/skills")]);
    let mut skills = BTreeMap::new();
    for path in directories.iter().flat_map(|directory| find_skill_files(directory, MAX_DEPTH)) {
        match Skill::read(path) {
            Ok((name, skill)) => _ = skills.entry(name).or_insert(skill),
            Err(problem) => problems.push(problem),
        }
    }
    skills
}

/// Returns a system prompt section with each skill's name and description. The model reads a skill's file on demand.
pub fn build_listing_section(skills: &BTreeMap<String, Skill>) -> Option<Section> {
    let listed = skills.iter().filter(|(_, skill)| !skill.is_user_only);
    let lines: String =
        listed.map(|(name, skill)| format!("\n- {name}: {} ({})", skill.description, skill.path.display())).collect();
    let text =
        format!("Skills. When a task matches one, read its file first; paths in it start from its folder.{lines}");
    if lines.is_empty() { None } else { Some(Section { source: "skills".into(), text }) }
}

fn find_skill_files(directory: &Path, remaining_depth: usize) -> Vec<PathBuf> {
    // Most search directories do not exist, so an unreadable directory counts as empty.
    let mut children: Vec<_> =
        std::fs::read_dir(directory).into_iter().flatten().flatten().map(|child| child.path()).collect();
    children.sort();
    let is_skill_file =
        |path: &&PathBuf| path.file_name().is_some_and(|name| name.eq_ignore_ascii_case("SKILL.md")) && path.is_file();
    match children.iter().find(is_skill_file) {
        Some(file) => vec![file.clone()],
        None if remaining_depth == 0 => Vec::new(),
        None => children.iter().flat_map(|child| find_skill_files(child, remaining_depth - 1)).collect(),
    }
}

impl Skill {
    fn read(path: PathBuf) -> Result<(String, Self), String> {
        let Document { mut fields, body } = Document::read(&path)?;
        let Some(description) = fields.remove("description") else {
            return Err(format!(
                "{} is left out: it must begin with `---`, a `description:` line and `---`",
                path.display()
            ));
        };
        let directory = path.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
        let name = fields.remove("name").unwrap_or(directory.into()).to_lowercase().replace([' ', '/', '*'], "-");
        let is_user_only =
            fields.get("disable-model-invocation").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        Ok((
            name,
            Self { description: description.chars().take(MAX_DESCRIPTION_CHARS).collect(), path, body, is_user_only },
        ))
    }

    pub fn expand_to_prompt(&self, name: &str, request: &str) -> String {
        let Self { path, body, .. } = self;
        format!("<skill name=\"{name}\" file=\"{}\">\n{body}\n</skill>\n\n{request}", path.display()).trim_end().into()
    }
}

//! Discovers a session's resources on disk: `AGENTS.md` files, skills and prompt templates.

mod document;
mod instructions;
mod skills;
mod templates;

use std::path::PathBuf;

use agentd_harness::{BoxError, Command, Context, Extension, Flow, Section, Workspace, async_trait};
use parking_lot::Mutex;

pub(crate) use instructions::find_instruction_file;

const SKILL_PREFIX: &str = "skill:";

/// Adds the instruction files and the list of skills to the system prompt, and adds `/skill:NAME` and templates as
/// commands. Commands are looked up on each use, so a new file is available immediately.
pub struct Resources {
    user_dir: PathBuf,
    /// The error messages for unusable files, held until the next model request reports them.
    problems: Mutex<Vec<String>>,
}

impl Resources {
    /// Creates an extension that searches `user_dir`, the session's working directory and its ancestors.
    pub fn new(user_dir: impl Into<PathBuf>) -> Self {
        Self { user_dir: user_dir.into(), problems: Mutex::default() }
    }

    fn replace_problems(&self, problems: Vec<String>) -> Vec<String> {
        std::mem::replace(&mut self.problems.lock(), problems)
    }

    fn format_overview(&self, workspace: &Workspace) -> String {
        let mut problems = Vec::new();
        let files =
            instructions::load_sections(&self.user_dir, workspace, &mut problems).into_iter().map(|file| file.source);
        let skills = skills::find_skills(&self.user_dir, workspace, &mut problems).into_iter();
        let skills = skills.map(|(name, skill)| format!("/{SKILL_PREFIX}{name}  {}", skill.path.display()));
        let templates = templates::find_templates(&self.user_dir, workspace).into_iter();
        let templates = templates.map(|(name, path)| format!("/{name}  {}", path.display()));
        let lines: Vec<_> = files.chain(skills).chain(templates).chain(problems).collect();
        if lines.is_empty() { "No AGENTS.md, skills or prompt templates were found.".into() } else { lines.join("\n") }
    }
}

#[async_trait]
impl Extension for Resources {
    fn name(&self) -> &str {
        "resources"
    }

    fn build_system_sections(&self, workspace: &Workspace) -> Vec<Section> {
        let mut problems = Vec::new();
        let mut sections = instructions::load_sections(&self.user_dir, workspace, &mut problems);
        sections.extend(skills::build_listing_section(&skills::find_skills(&self.user_dir, workspace, &mut problems)));
        self.replace_problems(problems);
        sections
    }

    fn list_commands(&self, workspace: &Workspace) -> Vec<Command> {
        let skills = skills::find_skills(&self.user_dir, workspace, &mut Vec::new()).into_iter();
        let skills = skills.map(|(name, skill)| Command::new(format!("{SKILL_PREFIX}{name}"), skill.description));
        let templates = templates::find_templates(&self.user_dir, workspace).into_iter();
        let templates = templates.map(|(name, path)| Command::new(name, templates::read_description(&path)));
        let overview = Command::new("resources", "List the instruction files, skills and templates here").immediate();
        [overview].into_iter().chain(skills).chain(templates).collect()
    }

    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        let workspace = cx.workspace();
        let prompt = match name.strip_prefix(SKILL_PREFIX) {
            _ if name == "resources" => return cx.reply_to_user(self.format_overview(&workspace)).map(|()| Flow::Done),
            Some(name) => skills::find_skills(&self.user_dir, &workspace, &mut Vec::new())
                .get(name)
                .map(|skill| Ok(skill.expand_to_prompt(name, arguments))),
            None => templates::find_templates(&self.user_dir, &workspace)
                .get(name)
                .map(|path| templates::expand_template(path, arguments)),
        };
        cx.expand_command(prompt.ok_or_else(|| {
            format!("the file of `/{name}` no longer exists; `/resources` lists the available files")
        })??)?;
        Ok(Flow::AskModel)
    }

    async fn before_request(&self, cx: &Context) -> Result<(), BoxError> {
        for problem in self.replace_problems(Vec::new()) {
            cx.warn(problem)?;
        }
        Ok(())
    }
}

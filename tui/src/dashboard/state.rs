//! The dashboard's state and key handling. This module does no I/O.

use agentd_proto::v1::{Entry, Item, Job, Run, Session};
use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::diff::DiffView;
use crate::editor::Editor;
use crate::terminal::Size;

const PAGE_SIZE: usize = 10;

#[derive(Default)]
pub struct Overview {
    pub sessions: Vec<Session>,
    pub jobs: Vec<Job>,
    pub inbox: Vec<Item>,
    /// Today's token count.
    pub tokens: u64,
    pub cost: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pane {
    Sessions,
    Jobs,
    Inbox,
}

pub struct State {
    pub overview: Overview,
    pub pane: Pane,
    pub selected_index: usize,
    /// The selected session's last entries.
    pub preview: Vec<Entry>,
    /// The selected job's last runs, newest first.
    pub runs: Vec<Run>,
    /// The session that is being replied to, and the draft.
    pub reply: Option<(String, Editor)>,
    /// The changes that replace the lists until the user closes them.
    pub diff: Option<DiffView>,
    /// The action that runs if its key is pressed again.
    unconfirmed_action: Option<Action>,
    pub message: String,
    /// Why the daemon is unreachable. While this is set, the overview is stale and no request is sent.
    pub disconnect_reason: Option<&'static str>,
}

#[derive(Clone, PartialEq)]
pub enum Action {
    Quit,
    Suspend,
    Attach(String),
    Send { session: String, text: String },
    Answer { id: String, approve: bool },
    Clear(String),
    Stop(String),
    Pause(String),
    Resume(String),
    Run(String),
    ShowDiff(String),
    Apply(String),
    Discard(String),
}

impl State {
    pub fn new() -> Self {
        Self {
            overview: Overview::default(),
            pane: Pane::Sessions,
            selected_index: 0,
            preview: Vec::new(),
            runs: Vec::new(),
            reply: None,
            diff: None,
            unconfirmed_action: None,
            message: String::new(),
            disconnect_reason: None,
        }
    }

    /// Replaces the overview. The selection follows its item's id, so that a key press cannot act on a different item
    /// that moved to the same index.
    pub fn set_overview(&mut self, mut overview: Overview) {
        let selected = self.list_row_ids().get(self.selected_index).map(|id| id.to_string());
        overview
            .sessions
            .sort_by_key(|session| (!["waiting", "parked"].contains(&session.status.as_str()), session.inbox == 0));
        overview.inbox.sort_by_key(|item| !["approval", "question"].contains(&item.kind.as_str()));
        self.overview = overview;
        self.disconnect_reason = None;
        let ids = self.list_row_ids();
        self.selected_index = ids
            .iter()
            .position(|id| Some(*id) == selected.as_deref())
            .unwrap_or(self.selected_index.min(ids.len().saturating_sub(1)));
    }

    pub fn get_selected_session(&self) -> Option<String> {
        let Overview { sessions, jobs, inbox, .. } = &self.overview;
        let name = match self.pane {
            Pane::Sessions => &sessions.get(self.selected_index)?.name,
            Pane::Jobs if jobs.get(self.selected_index)?.fresh => {
                &self.list_selected_job_runs().find(|run| !run.session.is_empty())?.session
            }
            Pane::Jobs => &jobs.get(self.selected_index)?.session,
            Pane::Inbox => &inbox.get(self.selected_index)?.session,
        };
        Some(name.clone()).filter(|name| !name.is_empty())
    }

    pub fn get_selected_job(&self) -> Option<String> {
        if self.pane != Pane::Jobs {
            return None;
        }
        Some(self.overview.jobs.get(self.selected_index)?.id.clone())
    }

    pub fn list_selected_job_runs(&self) -> impl Iterator<Item = &Run> {
        let job = self.get_selected_job();
        self.runs.iter().filter(move |run| Some(&run.job) == job.as_ref())
    }

    /// Returns the session whose changes are shown, or else the selected one.
    fn get_reviewed_session(&self) -> Option<String> {
        self.diff.as_ref().map(|diff| diff.session.clone()).or_else(|| self.get_selected_session())
    }

    /// Whether the reviewed session may have a worktree. The overview omits stopped sessions, so they may.
    pub fn may_have_worktree(&self) -> bool {
        let Some(name) = self.get_reviewed_session() else { return false };
        self.overview
            .sessions
            .iter()
            .find(|session| session.name == name)
            .is_none_or(|session| session.worktree.is_some())
    }

    /// Returns the approval request of the selected item.
    pub fn get_selected_approval(&self) -> Option<&agentd_proto::v1::Approval> {
        match self.pane {
            Pane::Sessions => self.overview.sessions.get(self.selected_index)?.approval.as_ref(),
            Pane::Inbox => self.overview.inbox.get(self.selected_index)?.approval.as_ref(),
            Pane::Jobs => None,
        }
    }

    pub fn handle_key(&mut self, key: KeyEvent) -> Option<Action> {
        let is_control = key.modifiers == KeyModifiers::CONTROL;
        if let Some((session, mut editor)) = self.reply.take() {
            match key.code {
                KeyCode::Enter if self.disconnect_reason.is_some() => {}
                KeyCode::Enter => return Some(Action::Send { session, text: editor.get_text() }),
                KeyCode::Esc => return None,
                KeyCode::Char('c') if is_control => return None,
                _ => editor.handle_key(key),
            }
            self.reply = Some((session, editor));
            return None;
        }
        self.message.clear();
        let unconfirmed_action = self.unconfirmed_action.take();
        let id = self.list_row_ids().get(self.selected_index).map(|id| id.to_string());
        let last_index = self.list_row_ids().len().saturating_sub(1);
        match (key.code, self.pane) {
            (KeyCode::Char('z'), _) if is_control => return Some(Action::Suspend),
            (KeyCode::Char('c' | 'd'), _) if is_control => return Some(Action::Quit),
            _ if is_control => {}
            (KeyCode::Char(letter @ ('a' | 'x')), _)
                if self.disconnect_reason.is_none() && self.may_have_worktree() =>
            {
                let session = self.get_reviewed_session()?;
                let (action, verb) = match letter {
                    'a' => (Action::Apply(session.clone()), "apply"),
                    _ => (Action::Discard(session.clone()), "discard"),
                };
                if unconfirmed_action.as_ref() == Some(&action) {
                    self.diff = None;
                    return Some(action);
                }
                self.message = format!("Press {letter} again to {verb} the worktree of {session}.");
                self.unconfirmed_action = Some(action);
            }
            (KeyCode::Char('q') | KeyCode::Esc, _) if self.diff.is_some() => self.diff = None,
            (code, _) if let Some(diff) = &mut self.diff => diff.handle_key(code, Size::current()),
            (KeyCode::Char('q') | KeyCode::Esc, _) => return Some(Action::Quit),
            (KeyCode::Up | KeyCode::Char('k'), _) => self.selected_index = self.selected_index.saturating_sub(1),
            (KeyCode::Down | KeyCode::Char('j'), _) => self.selected_index = last_index.min(self.selected_index + 1),
            (KeyCode::PageUp, _) => self.selected_index = self.selected_index.saturating_sub(PAGE_SIZE),
            (KeyCode::PageDown, _) => self.selected_index = last_index.min(self.selected_index + PAGE_SIZE),
            (KeyCode::Tab, pane) => {
                self.pane = [Pane::Jobs, Pane::Inbox, Pane::Sessions][pane as usize];
                self.selected_index = 0;
            }
            _ if self.disconnect_reason.is_some() => {}
            (KeyCode::Enter, _) => return self.get_selected_session().map(Action::Attach),
            (KeyCode::Char('d'), _) => return self.get_selected_session().map(Action::ShowDiff),
            (KeyCode::Char('r'), _) => self.reply = self.get_selected_session().map(|session| (session, Editor::new())),
            (KeyCode::Char(answer @ ('y' | 'n')), _) => {
                return Some(Action::Answer { id: self.get_selected_approval()?.id.clone(), approve: answer == 'y' });
            }
            (KeyCode::Char('s'), Pane::Sessions) => return id.map(Action::Stop),
            (KeyCode::Char('p'), Pane::Jobs) if self.overview.jobs.get(self.selected_index)?.status == "paused" => {
                return id.map(Action::Resume);
            }
            (KeyCode::Char('p'), Pane::Jobs) => return id.map(Action::Pause),
            (KeyCode::Char('g'), Pane::Jobs) => return id.map(Action::Run),
            (KeyCode::Char('c'), Pane::Inbox) => return id.map(Action::Clear),
            _ => {}
        }
        None
    }

    pub fn list_row_ids(&self) -> Vec<&str> {
        match self.pane {
            Pane::Sessions => self.overview.sessions.iter().map(|session| session.id.as_str()).collect(),
            Pane::Jobs => self.overview.jobs.iter().map(|job| job.id.as_str()).collect(),
            Pane::Inbox => self.overview.inbox.iter().map(|item| item.id.as_str()).collect(),
        }
    }
}

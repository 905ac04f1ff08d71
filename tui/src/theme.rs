//! Styles. They use the terminal's own palette and no background, so they suit light and dark themes.
//! Color is never the only indicator of a meaning.

use ratatui::style::{Color, Modifier, Style};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().add_modifier(Modifier::BOLD);
pub const DIM: Style = Style::new().add_modifier(Modifier::DIM);
pub const ACCENT: Style = Style::new().fg(Color::Cyan);
pub const SUCCESS: Style = Style::new().fg(Color::Green);
pub const ERROR: Style = Style::new().fg(Color::Red);
/// Magenta, because yellow is unreadable on a white background.
pub const WARNING: Style = Style::new().fg(Color::Magenta);

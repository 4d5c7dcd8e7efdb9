//! The live view: it reads the tables every second, and redraws the terminal's alternate screen.

use std::io::{self, Read, Write};
use std::pin::pin;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use futures_util::{StreamExt, stream};
use r_client::top::Top;
use r_client::{Client, Error};
use r_service::signals::listen_for_termination;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::report::{Line, ScreenSize, format_report};
use super::table::truncate_text;
use crate::output::format_duration_ms;

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const CTRL_C: u8 = 3;
const KEY_HELP: &str = "q: quit   r-ctl reset --id ID: free a bucket   r-ctl top | less: all rows";

/// The terminal in raw mode and on its alternate screen. Dropping this restores it.
struct Screen;

#[derive(Default)]
struct View {
    /// The result of the last successful read, and its time.
    top: Option<(Top, Instant)>,
    /// The summary and the cause of the last read's failure.
    failure: Option<(&'static str, String)>,
}

/// Shows the tables until `q`, Ctrl-C, SIGINT or SIGTERM.
pub async fn run_until_quit(client: &Client) -> Result<()> {
    let mut termination = pin!(listen_for_termination()?);
    let screen = Screen::enter().context("cannot set up the terminal")?;
    let mut resizes = signal(SignalKind::window_change())?;
    let mut quit_key = listen_for_quit_key();
    let mut reads = pin!(stream::unfold(Duration::ZERO, async |delay| {
        sleep(delay).await;
        Some((client.top().await, REFRESH_INTERVAL))
    }));

    let mut view = View::default();
    loop {
        screen
            .draw_view(&view)
            .context("cannot write to the terminal")?;
        tokio::select! {
            () = &mut termination => return Ok(()),
            Some(result) = reads.next() => view.apply_result(result, client),
            _ = &mut quit_key => return Ok(()),
            _ = resizes.recv() => {}
        }
    }
}

/// Returns a future that completes on `q`, Ctrl-C or the end of stdin, which must be in raw mode.
fn listen_for_quit_key() -> impl Future + Unpin {
    let (sender, receiver) = oneshot::channel();
    // The runtime would wait at exit for a blocking task, but not for a thread.
    thread::spawn(move || {
        let mut keys = io::stdin().lock().bytes().map_while(Result::ok);
        sender.send(keys.any(|key| matches!(key, b'q' | CTRL_C)))
    });
    receiver
}

impl View {
    fn apply_result(&mut self, result: Result<Top, Error>, client: &Client) {
        self.failure = match result {
            Ok(top) => {
                self.top = Some((top, Instant::now()));
                None
            }
            Err(Error::NoDecision(cause)) => {
                let cause = client
                    .stats()
                    .discovery_error
                    .unwrap_or_else(|| cause.to_string());
                Some(("The fleet does not reply", cause))
            }
            Err(error) => Some(("The tables cannot be read", error.to_string())),
        };
    }

    /// Returns exactly `size.height` lines.
    fn format_lines(&self, size: ScreenSize) -> Vec<Line> {
        let mut lines = Vec::new();
        if let Some((summary, cause)) = &self.failure {
            let age = self.top.as_ref().map_or_default(|(_, read_at)| {
                let age = format_duration_ms(read_at.elapsed().as_secs() * 1000);
                format!(" These rows are {age} old.")
            });
            lines.push(Line {
                text: format!("{summary}; retrying.{age}"),
                is_heading: true,
            });
            lines.extend(wrap_words(cause, size.width).into_iter().map(Line::from));
            lines.push(String::new().into());
        }

        let body_height = size.height.saturating_sub(1);
        let height = body_height.saturating_sub(lines.len());
        match &self.top {
            Some((top, _)) => lines.extend(format_report(top, Some(ScreenSize { height, ..size }))),
            None if lines.is_empty() => lines.push("Connecting…".to_owned().into()),
            None => {}
        }
        lines.resize_with(body_height, || String::new().into());
        lines.push(KEY_HELP.to_owned().into());
        lines
    }
}

/// Splits `text` into lines of at most `max_width` bytes, except for a word that is longer. Drops
/// control characters.
fn wrap_words(text: &str, max_width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(|character: char| character == ' ' || character.is_control()) {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < max_width => line.extend([" ", word]),
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        // A terminal that disagrees about a character's width must not wrap the line.
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        Ok(screen)
    }

    /// Overwrites every line in one write, so that the screen does not flicker.
    fn draw_view(&self, view: &View) -> io::Result<()> {
        let (width, height) = terminal::size()?;
        let size = ScreenSize {
            width: width.into(),
            height: height.into(),
        };

        let mut frame = Vec::new();
        for (line, row) in view.format_lines(size).iter().zip(0..height) {
            queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine))?;
            if line.is_heading {
                queue!(frame, SetAttribute(Attribute::Bold))?;
            }
            queue!(
                frame,
                Print(truncate_text(&line.text, size.width)),
                SetAttribute(Attribute::Reset)
            )?;
        }

        let mut stdout = io::stdout();
        stdout.write_all(&frame)?;
        stdout.flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(
            io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}

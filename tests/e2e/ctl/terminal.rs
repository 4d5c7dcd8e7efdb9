//! Runs a command in a pseudo-terminal, and interprets its output as a terminal would.

use std::fs::File;
use std::io::{Read, Write};
use std::num::NonZeroU16;
use std::process::{Child, Command, ExitStatus};

use r_harness::{wait_for, wrap_command};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

pub struct Terminal {
    pub child: Child,
    controller: File,
    device: File,
    parser: vt100::Parser,
    initial_modes: LocalModes,
}

impl Terminal {
    /// Starts `command` with a new controlling terminal of 24 rows and 80 columns.
    pub fn spawn(command: &Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let controller = File::from(openpt(flags).unwrap());
        unlockpt(&controller).unwrap();
        fcntl_setfl(&controller, OFlags::NONBLOCK).unwrap();
        let device = File::from(ioctl_tiocgptpeer(&controller, flags).unwrap());
        let (row_count, column_count) = set_device_size(&device, 24, 80);
        let initial_modes = tcgetattr(&device).unwrap().local_modes;

        let child = wrap_command(&["setsid", "--ctty"], command)
            .env("TERM", "xterm")
            .stdin(device.try_clone().unwrap())
            .stdout(device.try_clone().unwrap())
            .stderr(device.try_clone().unwrap())
            .spawn()
            .unwrap();
        let parser = vt100::Parser::new(row_count, column_count, 0);
        Self {
            child,
            controller,
            device,
            parser,
            initial_modes,
        }
    }

    pub fn resize(&mut self, row_count: u16, column_count: u16) {
        let (row_count, column_count) = set_device_size(&self.device, row_count, column_count);
        self.parser.set_size(row_count, column_count);
    }

    pub fn send_keys(&mut self, keys: &str) {
        self.controller.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits until the screen's text satisfies `condition`, and returns it.
    pub fn wait_for_screen(
        &mut self,
        description: &str,
        condition: impl Fn(&str) -> bool,
    ) -> String {
        wait_for(description, || {
            self.read_output();
            Some(self.parser.screen().contents()).filter(|text| condition(text))
        })
    }

    /// Waits for the command to exit, and asserts that it has restored the terminal.
    pub fn wait_for_clean_exit(&mut self) -> ExitStatus {
        let status = wait_for("the exit", || {
            self.read_output();
            self.child.try_wait().unwrap()
        });
        self.wait_for_screen("the empty main screen", str::is_empty);

        let screen = self.parser.screen();
        assert!(!screen.alternate_screen() && !screen.hide_cursor());
        assert_eq!(
            tcgetattr(&self.device).unwrap().local_modes,
            self.initial_modes
        );
        status
    }

    fn read_output(&mut self) {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = self.controller.read(&mut buffer) {
            self.parser.process(&buffer[..length]);
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn set_device_size(device: &File, ws_row: u16, ws_col: u16) -> (NonZeroU16, NonZeroU16) {
    tcsetwinsize(
        device,
        Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )
    .unwrap();
    (ws_row.try_into().unwrap(), ws_col.try_into().unwrap())
}

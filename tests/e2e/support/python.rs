//! Installs the official Python client in a virtual environment.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

const PACKAGE: &str = "ratelimitly==2.0.0";

/// Installs the client under the target directory, unless an earlier call did, and returns the
/// path of the interpreter that can import it.
pub fn install_python_client() -> PathBuf {
    let target_directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let lock_file = File::create(target_directory.join("python.lock")).unwrap();
    lock_file.lock().unwrap();

    let venv = target_directory.join(PACKAGE.replace("==", "-"));
    let interpreter = venv.join("bin/python");
    let completion_marker = venv.join("installed");
    if !(completion_marker.exists() && interpreter.exists()) {
        run_python(
            Command::new("python3")
                .args(["-m", "venv", "--clear"])
                .arg(&venv),
        );
        run_python(Command::new(&interpreter).args(["-m", "pip", "install", "-q", PACKAGE]));
        File::create(completion_marker).unwrap();
    }
    interpreter
}

#[track_caller]
fn run_python(command: &mut Command) {
    let status = command.status().expect("these tests need python3");
    assert!(status.success(), "{command:?} failed with {status}");
}

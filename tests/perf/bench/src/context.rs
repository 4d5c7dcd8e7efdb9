//! The executables and cores that every benchmark uses.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Result, bail};
use r_harness::get_allowed_cores;

#[derive(Clone)]
pub struct BenchContext {
    /// The r-server to measure.
    pub server_executable: PathBuf,
    /// The r-server from `--baseline`.
    pub baseline_executable: Option<PathBuf>,
    /// Identifies the measured code: a hash of r-server, and of this executable, which contains the
    /// client and the engine.
    pub build_hash: u64,
    /// The core of the measured server.
    pub server_core: usize,
    /// The core of the load generator.
    pub load_core: usize,
}

impl BenchContext {
    pub fn new(server_executable: PathBuf, baseline_executable: Option<PathBuf>) -> Result<Self> {
        // The first and the last are the least likely to be hardware threads of one physical core.
        let [server_core, .., load_core] = get_allowed_cores()[..] else {
            bail!("the benchmarks need two cores");
        };
        let executables = [
            fs::read(&server_executable)?,
            fs::read(env::current_exe()?)?,
        ];
        Ok(Self {
            server_executable,
            baseline_executable,
            build_hash: BuildHasherDefault::<DefaultHasher>::new().hash_one(executables),
            server_core,
            load_core,
        })
    }
}

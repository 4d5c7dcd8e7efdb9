//! One `r-server run` process with its own working directory.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use r_wire::{ApiKey, ServerId};
use tempfile::TempDir;

use crate::address::find_free_address;
use crate::http::http_get;
use crate::process::Process;
use crate::program::{create_command, create_isolated_command, wrap_command};
use crate::wait::wait_for;

const FLEET_SECRET: &str = "the fleet secret that every test node uses";

/// The settings of a [`Node`].
pub struct NodeBuilder {
    directory: TempDir,
    executable: Option<PathBuf>,
    launcher: Vec<OsString>,
    listen_addresses: Vec<SocketAddr>,
    args: Vec<OsString>,
    variables: Vec<(String, String)>,
}

/// One `r-server run` process. It derefs to its [`Process`] for signals and the log.
///
/// Its temporary working directory holds the keys file `keys` and the state directory `state`.
pub struct Node {
    process: Process,
    settings: NodeBuilder,
    server_id: Option<ServerId>,
}

impl NodeBuilder {
    /// Listens on `addresses` instead of one from [`find_free_address`]. Port 0 is allowed.
    pub fn listen(mut self, addresses: &[SocketAddr]) -> Self {
        self.listen_addresses = addresses.to_vec();
        self
    }

    /// Adds a flag and its value. A relative path is resolved in the node's working directory.
    pub fn flag(mut self, flag: &str, value: impl ToString) -> Self {
        self.args.extend([flag.into(), value.to_string().into()]);
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.into(), value.to_string()));
        self
    }

    /// Makes the node a member of a fleet with `peers`. The fleet secret is in the file `secret`.
    pub fn peers(self, peers: &[SocketAddr]) -> Self {
        let builder = self
            .file("secret", FLEET_SECRET)
            .flag("--fleet-secret", "secret");
        peers
            .iter()
            .fold(builder, |builder, peer| builder.flag("--peer", peer))
    }

    /// Runs the executable at the absolute `path` instead of the workspace's `r-server`.
    pub fn executable(mut self, path: &Path) -> Self {
        self.executable = Some(path.to_owned());
        self
    }

    /// Starts the node through a launcher command, as [`wrap_command`] describes.
    pub fn launcher(mut self, words: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.launcher = words.into_iter().map(Into::into).collect();
        self
    }

    /// Advances the node's `CLOCK_BOOTTIME`, which times its windows, by `uptime`, as on a host
    /// that booted earlier. It needs root, and it replaces the [`launcher`](Self::launcher).
    pub fn extra_uptime(self, uptime: Duration) -> Self {
        let offset = format!("--boottime={}", uptime.as_secs());
        self.launcher(["unshare", "--time", &offset])
    }

    /// Sets a random [`extra_uptime`](Self::extra_uptime), as if the node had its own host.
    pub fn random_extra_uptime(self) -> Self {
        self.extra_uptime(Duration::from_secs(rand::random_range(0..1_000_000)))
    }

    /// Creates the symbolic link `name` in the node's working directory.
    pub fn symlink(self, name: &str, target: impl AsRef<Path>) -> Self {
        symlink(target, self.directory.path().join(name)).unwrap();
        self
    }

    /// Writes the file `name` in the node's working directory.
    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.directory.path().join(name), contents).unwrap();
        self
    }

    /// Starts the node and waits until it serves.
    pub fn start(self) -> Node {
        let mut node = self.spawn();
        node.wait_until_serving();
        node
    }

    /// Starts the node without waiting for it.
    pub fn spawn(self) -> Node {
        Node {
            process: self.spawn_process(),
            settings: self,
            server_id: None,
        }
    }

    fn spawn_process(&self) -> Process {
        let mut command = match &self.executable {
            Some(path) => create_isolated_command(path),
            None => create_command("r-server"),
        };
        command.envs(self.variables.iter().cloned());
        command.args(["run", "--keys", "keys", "--state-dir", "state"]);
        for address in &self.listen_addresses {
            command.arg("--listen").arg(address.to_string());
        }
        command.args(&self.args);

        Process::spawn(wrap_command(&self.launcher, &command).current_dir(&self.directory))
    }
}

impl Node {
    /// Starts a node that serves `key`, and waits until it serves.
    pub fn start(key: &ApiKey) -> Self {
        Self::builder(key).start()
    }

    /// Returns the settings of a node that serves `key` as the tenant `test`.
    pub fn builder(key: &ApiKey) -> NodeBuilder {
        Self::builder_at(key, find_free_address(), &env::temp_dir())
    }

    /// Like [`Node::builder`], for a node that listens on `address` and has its working directory
    /// inside `parent_directory`.
    pub fn builder_at(key: &ApiKey, address: SocketAddr, parent_directory: &Path) -> NodeBuilder {
        let builder = NodeBuilder {
            directory: TempDir::new_in(parent_directory).unwrap(),
            executable: None,
            launcher: Vec::new(),
            listen_addresses: vec![address],
            args: Vec::new(),
            variables: Vec::new(),
        };
        builder.file("keys", format!("{} test\n", *key.reveal()))
    }

    /// The first address that the node listens on.
    pub fn address(&self) -> SocketAddr {
        self.addresses()[0]
    }

    /// Every address that the node listens on.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.settings.listen_addresses
    }

    /// The server ID with which the node last served.
    pub fn server_id(&self) -> ServerId {
        self.server_id
            .expect("the server ID is unknown until the node has served")
    }

    /// The path of `name`, such as `keys` or `state`, in the node's working directory.
    pub fn path(&self, name: &str) -> PathBuf {
        self.settings.directory.path().join(name)
    }

    /// Waits until the node has exited, and deletes its state directory.
    pub fn wipe_state(&mut self) {
        self.process.wait_for_exit();
        fs::remove_dir_all(self.path("state")).unwrap();
    }

    /// Makes later restarts run the workspace's `r-server` instead of [`NodeBuilder::executable`].
    pub fn use_workspace_executable(&mut self) {
        self.settings.executable = None;
    }

    /// Calls [`Node::respawn`] and waits until the node serves.
    pub fn restart(&mut self) {
        self.respawn();
        self.wait_until_serving();
    }

    /// Waits until the node has exited, and starts it again with the same settings and an empty
    /// log.
    pub fn respawn(&mut self) {
        self.process.wait_for_exit();
        self.process = self.settings.spawn_process();
    }

    /// Waits until the node serves, and reads its server ID and bound addresses from the log.
    #[track_caller]
    pub fn wait_until_serving(&mut self) {
        if let Err(error) = self.try_wait_until_serving() {
            panic!("{error}");
        }
    }

    /// Like [`Node::wait_until_serving`], but returns an error instead of panicking.
    ///
    /// # Errors
    ///
    /// As [`Process::try_wait_for_log`].
    pub fn try_wait_until_serving(&mut self) -> io::Result<()> {
        let server_id = self.process.try_wait_for_log("serving server_id=")?;
        self.server_id = Some(ServerId(server_id.parse().unwrap()));

        let bound_addresses = self.process.find_log_words_after(" listening address=");
        let addresses = self.settings.listen_addresses.iter_mut();
        for (address, bound_address) in addresses.zip(bound_addresses) {
            *address = bound_address.parse().unwrap();
        }
        Ok(())
    }

    /// Waits until the node has logged the address of its `--http` listener, and returns it.
    pub fn wait_for_http_address(&self) -> SocketAddr {
        let address = wait_for("the HTTP listener", || {
            self.find_log_words_after("HTTP server started address=")
                .pop()
        });
        address.parse().unwrap()
    }

    /// Returns the value of `r_server_datagrams_total` for `outcome`.
    #[track_caller]
    pub fn get_datagram_count(&self, outcome: &str) -> u64 {
        let series = format!(r#"r_server_datagrams_total{{outcome="{outcome}"}}"#);
        self.get_metric(&series) as u64
    }

    /// Scrapes `/metrics`, and returns the sum of the series that start with `prefix`, such as
    /// `r_server_peers{state="serving"}`.
    #[track_caller]
    pub fn get_metric(&self, prefix: &str) -> f64 {
        let (_, body) = http_get(self.wait_for_http_address(), "/metrics");
        body.lines()
            .filter(|line| line.starts_with(prefix))
            .map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap())
            .reduce(|sum, value| sum + value)
            .unwrap_or_else(|| panic!("no series starts with {prefix} in:\n{body}"))
    }
}

impl Deref for Node {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Node {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

//! `r-ctl console`: serves a live dashboard on loopback.
//!
//! [`sampler`] reads the fleet into a [`state::State`], which every open page polls through
//! [`routes`]. Only a search or a reset, in [`caller`], calls the fleet for a page. The page itself
//! is in the crate's `console` directory.

mod access;
mod assets;
mod caller;
mod fleet_view;
mod routes;
mod sampler;
pub mod search;
mod state;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use r_rules::Rules;
use r_service::duration::parse_duration;
use r_service::file_watcher::FileWatcher;
use r_service::http::{ConnectionLimits, serve_http};
use r_service::signals::listen_for_termination;
use tokio::net::TcpListener;

use crate::connection::{ConnectionArgs, read_api_key};
use crate::inspect::InspectArgs;
use crate::output::{print_line, print_to_stderr};
use access::Token;
use routes::Router;
use state::SharedState;

/// A browser opens up to six.
const MAX_CONNECTIONS: usize = 64;

#[derive(clap::Args)]
pub struct Args {
    /// The rules file, with which a search shows every limit of a caller. It is reloaded when it
    /// changes. Overrides in environment variables apply, as they do in the service.
    rules: Option<PathBuf>,

    /// The loopback address to listen on. Port 0 selects a free port.
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:0")]
    listen: SocketAddr,

    /// The retransmission interval of the console's calls, with which doctor also compares
    /// round-trip times [default: as for `check` and `doctor`].
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    unit: Option<Duration>,

    #[command(flatten)]
    inspect: InspectArgs,
}

pub async fn run(args: Args) -> Result<()> {
    ensure!(
        args.listen.ip().is_loopback(),
        "--listen must be a loopback address. To use the console from another host, run it with \
         `--listen 127.0.0.1:7460`, and there run `ssh -L 7460:127.0.0.1:7460 HOST`"
    );
    args.inspect.get_http_ports()?;
    let key_id = read_api_key()?.id();
    let client = ConnectionArgs::from_inspect_args(&args.inspect, args.unit).build_client()?;

    let rules_watcher = FileWatcher::new(&args.rules);
    let rules = args.rules.as_ref().map(Rules::load).transpose()?;
    let state = Arc::new(SharedState::new(rules));

    let termination = listen_for_termination()?;
    let listener = TcpListener::bind(args.listen)
        .await
        .with_context(|| format!("cannot listen on {}", args.listen))?;
    let token = Token::generate()?;
    // A browser sends a fragment neither to the server nor in `Referer`.
    let address = listener.local_addr()?;
    print_line(format_args!("http://{address}/#token={}", token.reveal()))?;
    print_to_stderr("open this URL in a browser, and keep it private. Ctrl-C stops the console");

    let router = Arc::new(Router {
        token,
        client: client.clone(),
        state: state.clone(),
    });
    let service = tower::service_fn(move |request| {
        let router = router.clone();
        async move { Ok::<_, Infallible>(router.handle_request(request).await) }
    });
    let limits = ConnectionLimits {
        max_connections: MAX_CONNECTIONS,
        ..ConnectionLimits::default()
    };

    // Only the server's future completes.
    tokio::select! {
        () = serve_http(listener, service, limits, termination) => {}
        () = sampler::sample_nodes(&state, &args.inspect, key_id) => {}
        () = sampler::sample_top(&state, &client) => {}
        () = sampler::run_doctor(&state, &args.inspect, args.unit) => {}
        () = sampler::reload_rules(&state, args.rules, rules_watcher) => {}
    }
    Ok(())
}

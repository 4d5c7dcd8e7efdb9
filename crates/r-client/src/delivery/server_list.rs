//! The known servers: their order by age, their responsiveness, and the address to use for each.

use std::net::SocketAddr;
use std::time::Duration;

use r_wire::ServerId;

use super::min_rtt::MinRttFilter;
use super::native_support::NativeSupport;
use super::policy::Policy;
use super::retransmission_budget::RetransmissionBudget;
use super::stats::ServerStats;
use crate::server::{MAX_SERVERS, Server};

/// The number of consecutive first rounds that a server must miss to become unresponsive.
const MAX_CONSECUTIVE_MISSES: u8 = 3;

/// The minimum time without a reply before a server's sockets are replaced, and so between two
/// replacements. A new source port can reorder datagrams across the server's workers, so this is
/// well above a node's ordinary pauses, such as the 250 ms that make a stall.
const MIN_SOCKET_TIMEOUT: Duration = Duration::from_secs(1);

/// A set of servers as a bitmask: bit `n` is the server at index `n` of the [`ServerList`].
pub(super) type ServerSet = u64;

const _: () = assert!(ServerSet::BITS as usize == MAX_SERVERS);

/// One server, and what its replies have shown.
#[derive(Clone)]
struct ServerState {
    /// The server as it was configured or discovered.
    config: Server,
    /// The ID from `config`, or else the one in the server's latest reply.
    id: Option<ServerId>,
    /// The index in `config.addresses` of the address that replies, if one is known.
    active_address_index: Option<usize>,
    /// The number of consecutive first rounds that ended without this server's reply.
    consecutive_misses: u8,
    /// One horizon after the first miss since its latest authentic reply, on time or late.
    liveness_deadline: Option<Duration>,
    /// Whether its latest reply was marked as cold.
    is_cold: bool,
    /// The highest sequence number of a request that it replied to within the first round.
    last_on_time_sequence: u64,
    /// When the sockets time out. It is set by a miss, and cleared by any datagram from the server.
    socket_deadline: Option<Duration>,
    /// Whether its latest reply to a published request had the `native` option.
    accepts_native: Option<bool>,
    budget: RetransmissionBudget,
    rtt_filter: MinRttFilter,
    reply_count: u64,
    decision_count: u64,
}

/// The servers that requests are sent to.
pub(super) struct ServerList {
    servers: Vec<ServerState>,
    /// Indexes into `servers`, oldest (lowest ID) first. Servers with an unknown ID come last.
    indexes_by_age: Vec<usize>,
    /// The budget of a new server.
    initial_budget: RetransmissionBudget,
    horizon: Duration,
    /// At least a horizon, for which the previous socket must stay open.
    socket_timeout: Duration,
    /// The addresses whose sockets have timed out and have not been replaced yet.
    timed_out_addresses: Vec<SocketAddr>,
}

impl ServerList {
    /// Creates an empty list.
    pub fn new(policy: &Policy) -> Self {
        Self {
            servers: Vec::new(),
            indexes_by_age: Vec::new(),
            initial_budget: RetransmissionBudget::new(policy),
            horizon: policy.horizon(),
            socket_timeout: policy.horizon().max(MIN_SOCKET_TIMEOUT),
            timed_out_addresses: Vec::new(),
        }
    }

    /// Replaces the list, keeping the state of each server that remains in it.
    ///
    /// Returns a function that maps a set of old indexes to the new indexes of the same servers.
    pub fn replace_servers(
        &mut self,
        servers: &[Server],
    ) -> impl Fn(ServerSet) -> ServerSet + use<> {
        let mut configs = servers.to_vec();
        configs.retain(|config| !config.addresses.is_empty());
        configs.sort();
        configs.dedup();
        configs.truncate(MAX_SERVERS);

        let old_servers = std::mem::take(&mut self.servers);
        let mut new_bit_by_old_index = [0; MAX_SERVERS];
        for (new_index, config) in configs.into_iter().enumerate() {
            let old_index = old_servers.iter().position(|old| match config.id {
                Some(_) => old.config.id == config.id,
                None => old.config == config,
            });

            let mut server = match old_index {
                Some(old_index) => {
                    new_bit_by_old_index[old_index] = 1 << new_index;
                    old_servers[old_index].clone()
                }
                None => ServerState::new(&config, self.initial_budget),
            };
            if server.config != config {
                server.config = config;
                server.active_address_index = None;
            }
            self.servers.push(server);
        }
        self.sort_by_age();
        self.timed_out_addresses.clear();

        move |old_set| {
            iter_indexes(old_set).fold(0, |new_set, index| new_set | new_bit_by_old_index[index])
        }
    }

    pub fn is_empty(&self) -> bool {
        self.servers.is_empty()
    }

    /// Returns the set that contains every server.
    pub fn to_full_set(&self) -> ServerSet {
        let unused_bits = (MAX_SERVERS - self.servers.len()) as u32;
        ServerSet::MAX.unbounded_shr(unused_bits)
    }

    pub fn contains_address(&self, address: SocketAddr) -> bool {
        self.servers
            .iter()
            .any(|server| server.config.addresses.contains(&address))
    }

    /// Returns the index of the server that a reply claims to be from. A server with a configured
    /// ID is matched by `id`, and any other by the `source` address.
    pub fn find_sender(&self, id: ServerId, source: SocketAddr) -> Option<usize> {
        self.servers
            .iter()
            .position(|server| match server.config.id {
                Some(configured_id) => configured_id == id,
                None => server.config.addresses.contains(&source),
            })
    }

    /// Records a valid reply from the server at `index`. `on_time_sequence` is the request's
    /// sequence number if the reply arrived within the first round, and `None` otherwise.
    pub fn record_reply(
        &mut self,
        index: usize,
        id: ServerId,
        source: SocketAddr,
        on_time_sequence: Option<u64>,
        is_cold: bool,
    ) {
        self.record_liveness(index, is_cold);
        let server = &mut self.servers[index];
        server.reply_count += 1;

        if let Some(sequence_number) = on_time_sequence {
            server.consecutive_misses = 0;
            server.last_on_time_sequence = server.last_on_time_sequence.max(sequence_number);
        }
        self.record_sender(index, id, source);
    }

    /// Records the ID and the source address of an authentic reply from the server at `index`.
    #[inline]
    pub fn record_sender(&mut self, index: usize, id: ServerId, source: SocketAddr) {
        let server = &mut self.servers[index];
        if server.active_address_index.is_none() {
            let addresses = &server.config.addresses;
            server.active_address_index = addresses.iter().position(|&address| address == source);
        }
        if server.id.replace(id) != Some(id) {
            self.sort_by_age();
        }
    }

    /// Records an authentic reply from the server at `index`, whose request may have finished.
    pub fn record_liveness(&mut self, index: usize, is_cold: bool) {
        let server = &mut self.servers[index];
        server.is_cold = is_cold;
        server.liveness_deadline = None;
    }

    /// Returns whether the server at `index` has missed a first round since its latest reply.
    pub fn is_liveness_unknown(&self, index: usize) -> bool {
        self.servers[index].liveness_deadline.is_some()
    }

    /// Records that the first round of request `sequence_number` ended without a reply from
    /// `missing_servers`.
    pub fn record_misses(
        &mut self,
        missing_servers: ServerSet,
        sequence_number: u64,
        now: Duration,
    ) {
        for index in iter_indexes(missing_servers) {
            let server = &mut self.servers[index];
            // If the server has replied to a later request, one datagram was lost and it is still
            // up.
            if server.last_on_time_sequence < sequence_number {
                server.consecutive_misses = server.consecutive_misses.saturating_add(1);
                server.liveness_deadline.get_or_insert(now + self.horizon);
                server.active_address_index = None;
            }
        }
    }

    /// Records that a datagram from the server at `index` has arrived, so its socket works.
    pub fn clear_socket_deadline(&mut self, index: usize) {
        self.servers[index].socket_deadline = None;
    }

    /// Starts or checks the socket timeout of each of `missing_servers`, which have just missed a
    /// first round. Returns the number of servers whose sockets have timed out.
    pub fn check_socket_deadlines(&mut self, missing_servers: ServerSet, now: Duration) -> u64 {
        let mut timed_out_count = 0;
        for index in iter_indexes(missing_servers) {
            let server = &mut self.servers[index];
            let next_deadline = now + self.socket_timeout;
            if now < *server.socket_deadline.get_or_insert(next_deadline) || server.is_responsive()
            {
                continue;
            }

            server.socket_deadline = Some(next_deadline);
            timed_out_count += 1;
            for address in &server.config.addresses {
                if !self.timed_out_addresses.contains(address) {
                    self.timed_out_addresses.push(*address);
                }
            }
        }
        timed_out_count
    }

    pub fn pop_timed_out_address(&mut self) -> Option<SocketAddr> {
        self.timed_out_addresses.pop()
    }

    pub fn get_rtt_filter(&mut self, index: usize) -> &mut MinRttFilter {
        &mut self.servers[index].rtt_filter
    }

    pub fn iter_budgets(&mut self) -> impl Iterator<Item = &mut RetransmissionBudget> {
        self.servers.iter_mut().map(|server| &mut server.budget)
    }

    /// Consumes one retransmission from the budget of each of `candidates`, and returns those whose
    /// balance allowed it.
    pub fn withdraw_budgets(&mut self, candidates: ServerSet) -> ServerSet {
        iter_indexes(candidates)
            .filter(|&index| self.servers[index].budget.try_withdraw())
            .fold(0, |recipients, index| recipients | 1 << index)
    }

    /// Returns the unresponsive servers whose budgets are low. They get no completions, so that a
    /// cold server among them has a balance for replays when the others fail.
    pub fn select_low_budget_servers(&self) -> ServerSet {
        self.select_servers(|server| !server.is_responsive() && server.budget.is_low())
    }

    pub fn select_by_id(&self, id: ServerId) -> ServerSet {
        self.select_servers(|server| server.id == Some(id))
    }

    pub fn select_cold_servers(&self) -> ServerSet {
        self.select_servers(|server| server.is_cold)
    }

    /// Returns the servers that are not cold, and are responsive or still send late replies.
    pub fn select_warm_servers(&self, now: Duration) -> ServerSet {
        self.select_servers(|server| {
            let is_alive = server
                .liveness_deadline
                .is_none_or(|deadline| now < deadline);
            !server.is_cold && (server.is_responsive() || is_alive)
        })
    }

    /// Records that the reply of server `id` decided `call_count` calls.
    pub fn record_decisions(&mut self, id: ServerId, call_count: u64) {
        if let Some(server) = self.servers.iter_mut().find(|server| server.id == Some(id)) {
            server.decision_count += call_count;
        }
    }

    /// Returns whether any of `candidates` is older than `server_id`, or has an unknown ID and so
    /// may be. Unresponsive servers count only if `include_unresponsive` is true.
    pub fn has_older_server(
        &self,
        candidates: ServerSet,
        server_id: ServerId,
        include_unresponsive: bool,
    ) -> bool {
        iter_indexes(candidates).any(|index| {
            let candidate = &self.servers[index];
            candidate.id.is_none_or(|id| id < server_id)
                && (include_unresponsive || candidate.is_responsive())
        })
    }

    pub fn record_native_option(&mut self, index: usize, accepts_native: bool) {
        self.servers[index].accepts_native = Some(accepts_native);
    }

    pub fn get_native_support(&self) -> NativeSupport {
        let mut has_supporting_server = false;
        let mut has_old_server = false;
        let mut awaits_reply = false;
        for server in &self.servers {
            match (server.accepts_native, server.id) {
                (Some(true), _) => has_supporting_server = true,
                (Some(false), _) if !server.is_responsive() => has_old_server = true,
                (Some(false), Some(id)) => return NativeSupport::Unsupported(id),
                _ => awaits_reply |= server.is_responsive(),
            }
        }

        if awaits_reply || !has_supporting_server {
            NativeSupport::Unknown
        } else if has_old_server {
            NativeSupport::Partial
        } else {
            NativeSupport::Supported
        }
    }

    pub fn has_responsive_server(&self) -> bool {
        self.servers.iter().any(ServerState::is_responsive)
    }

    /// Iterates over the addresses to send to, each with its server's bit, oldest server first. A
    /// server contributes its active address, or all of its addresses if none is active.
    pub fn iter_destinations(&self) -> impl Iterator<Item = (ServerSet, SocketAddr)> {
        self.indexes_by_age.iter().flat_map(|&index| {
            let server = &self.servers[index];
            let addresses = match server.active_address_index {
                Some(active_index) => &server.config.addresses[active_index..=active_index],
                None => &server.config.addresses[..],
            };
            addresses.iter().map(move |&address| (1 << index, address))
        })
    }

    /// Returns each server's statistics, oldest first.
    pub fn collect_stats(&self) -> Vec<ServerStats> {
        self.indexes_by_age
            .iter()
            .map(|&index| &self.servers[index])
            .map(|server| ServerStats {
                id: server.id,
                addresses: server.config.addresses.clone(),
                replies: server.reply_count,
                decisions: server.decision_count,
                is_responsive: server.is_responsive(),
            })
            .collect()
    }

    fn select_servers(&self, predicate: impl Fn(&ServerState) -> bool) -> ServerSet {
        (0..self.servers.len())
            .filter(|&index| predicate(&self.servers[index]))
            .fold(0, |set, index| set | 1 << index)
    }

    fn sort_by_age(&mut self) {
        self.indexes_by_age = (0..self.servers.len()).collect();
        self.indexes_by_age
            .sort_by_key(|&index| self.servers[index].id.unwrap_or(ServerId(u64::MAX)));
    }
}

impl ServerState {
    fn new(config: &Server, budget: RetransmissionBudget) -> Self {
        Self {
            config: config.clone(),
            id: config.id,
            active_address_index: None,
            consecutive_misses: 0,
            liveness_deadline: None,
            is_cold: false,
            last_on_time_sequence: 0,
            socket_deadline: None,
            accepts_native: None,
            budget,
            rtt_filter: MinRttFilter::default(),
            reply_count: 0,
            decision_count: 0,
        }
    }

    fn is_responsive(&self) -> bool {
        self.consecutive_misses < MAX_CONSECUTIVE_MISSES
    }
}

/// Iterates over the indexes of the bits that are set in `set`, in ascending order.
fn iter_indexes(mut set: ServerSet) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(index)
    })
}

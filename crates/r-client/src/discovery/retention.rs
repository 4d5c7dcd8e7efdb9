//! Keeps a responsive server in the list while DNS omits it, for a bounded time.
//!
//! Some name servers return a different subset of the records in each response. If the client
//! followed them, the oldest server in its list would keep changing, and each would grant tokens
//! whose earlier charges it had not received.

use std::time::Duration;

use crate::delivery::ServerStats;
use crate::server::{MAX_SERVERS, Server};

/// How long a server is retained after the last lookup that listed it. That spans at least five
/// refreshes, and ten with a TTL of 30 s.
const MAX_RETENTION: Duration = Duration::from_mins(5);

/// The servers that the client uses, each with the time of the last lookup that listed it.
#[derive(Default)]
pub(super) struct ServerRetention {
    entries: Vec<(Server, Duration)>,
}

impl ServerRetention {
    /// Returns the servers to use: `listed_servers`, then as many of the oldest retained servers as
    /// fit in [`MAX_SERVERS`]. `server_stats` describes the result of the previous call.
    pub fn merge_servers(
        &mut self,
        listed_servers: Vec<Server>,
        server_stats: &[ServerStats],
        now: Duration,
    ) -> Vec<Server> {
        let find_stats = |server: &Server| {
            server_stats
                .iter()
                .position(|stats| stats.addresses == server.addresses)
        };
        // If no server responds, the fault may be the client's own network.
        let is_outage = server_stats.iter().all(|stats| !stats.is_responsive);

        self.entries.retain(|(server, listed_at)| {
            now.saturating_sub(*listed_at) < MAX_RETENTION
                && !listed_servers
                    .iter()
                    .any(|listed| supersedes(listed, server))
                && find_stats(server)
                    .is_some_and(|index| is_outage || server_stats[index].is_responsive)
        });
        // `server_stats` is ordered by age, also for servers whose ID is known only from replies.
        self.entries.sort_by_key(|(server, _)| find_stats(server));
        self.entries
            .truncate(MAX_SERVERS.saturating_sub(listed_servers.len()));

        self.entries
            .splice(..0, listed_servers.into_iter().map(|server| (server, now)));
        self.entries
            .iter()
            .map(|(server, _)| server.clone())
            .collect()
    }
}

/// Returns whether `listed` has the ID or one of the addresses of `previous`.
fn supersedes(listed: &Server, previous: &Server) -> bool {
    (listed.id.is_some() && listed.id == previous.id)
        || listed
            .addresses
            .iter()
            .any(|address| previous.addresses.contains(address))
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use r_wire::ServerId;

    use super::*;

    #[derive(Default)]
    struct Fixture {
        retention: ServerRetention,
        servers: Vec<Server>,
        unresponsive_ports: Vec<u16>,
    }

    fn create_server(id: Option<u64>, port: u16) -> Server {
        Server {
            id: id.map(ServerId),
            addresses: vec![SocketAddr::from(([127, 0, 0, 1], port))],
        }
    }

    impl Fixture {
        /// Applies a lookup, and returns the ports of the resulting servers in ascending order,
        /// which is also their order by age.
        fn merge_servers(&mut self, now_seconds: u64, listed_servers: Vec<Server>) -> Vec<u16> {
            let stats: Vec<_> = self
                .servers
                .iter()
                .map(|server| ServerStats {
                    id: server.id,
                    addresses: server.addresses.clone(),
                    replies: 0,
                    decisions: 0,
                    is_responsive: !self.unresponsive_ports.contains(&get_port(server)),
                })
                .collect();
            let now = Duration::from_secs(now_seconds);
            self.servers = self.retention.merge_servers(listed_servers, &stats, now);
            self.servers.sort_by_key(get_port);
            self.servers.iter().map(get_port).collect()
        }

        /// The same for servers whose IDs equal their `ports`.
        fn merge_ports(&mut self, now_seconds: u64, ports: &[u16]) -> Vec<u16> {
            let servers = ports
                .iter()
                .map(|&port| create_server(Some(port.into()), port));
            self.merge_servers(now_seconds, servers.collect())
        }
    }

    fn get_port(server: &Server) -> u16 {
        server.addresses[0].port()
    }

    #[test]
    fn rotating_subsets_keep_every_server() {
        let mut fixture = Fixture::default();
        fixture.merge_ports(0, &[3, 4, 5]);

        for minute in 0..100 {
            let ports = [0, 1, 2].map(|offset| (minute + offset) % 5 + 1);
            let now_seconds = 60 * u64::from(minute + 1);
            assert_eq!(fixture.merge_ports(now_seconds, &ports), [1, 2, 3, 4, 5]);
        }
    }

    #[test]
    fn responsive_server_is_removed_five_minutes_after_it_was_last_listed() {
        let mut fixture = Fixture::default();
        fixture.merge_ports(0, &[1, 2]);
        fixture.merge_ports(100, &[1, 2]);

        assert_eq!(fixture.merge_ports(130, &[2]), [1, 2]);
        assert_eq!(fixture.merge_ports(399, &[2]), [1, 2]);
        assert_eq!(fixture.merge_ports(400, &[2]), [2]);
    }

    #[test]
    fn unresponsive_server_is_removed_by_the_first_lookup_that_omits_it() {
        let mut fixture = Fixture::default();
        fixture.merge_ports(0, &[1, 2, 3]);
        fixture.unresponsive_ports = vec![1, 2];

        assert_eq!(fixture.merge_ports(1, &[2, 3]), [2, 3]);
    }

    #[test]
    fn outage_of_every_server_removes_none() {
        let mut fixture = Fixture::default();
        fixture.merge_ports(0, &[1, 2]);
        fixture.unresponsive_ports = vec![1, 2];

        assert_eq!(fixture.merge_ports(1, &[2, 3]), [1, 2, 3]);
        assert_eq!(fixture.merge_ports(2, &[2, 3]), [2, 3]);
    }

    #[test]
    fn listed_server_replaces_one_with_its_id_or_its_address() {
        let mut fixture = Fixture::default();
        fixture.merge_ports(0, &[1, 2]);

        let listed_servers = vec![create_server(Some(9), 2), create_server(Some(1), 7)];
        fixture.merge_servers(1, listed_servers.clone());
        assert_eq!(fixture.servers, listed_servers);
    }

    #[test]
    fn addresses_of_a_host_name_are_retained_separately() {
        let mut fixture = Fixture::default();
        fixture.merge_servers(0, vec![create_server(None, 1), create_server(None, 2)]);

        let listed_servers = vec![create_server(None, 2), create_server(None, 3)];
        assert_eq!(fixture.merge_servers(1, listed_servers), [1, 2, 3]);
    }

    #[test]
    fn full_list_keeps_the_listed_servers_and_the_oldest_others() {
        let mut fixture = Fixture::default();
        for port in 1..200 {
            fixture.merge_ports(0, &[port]);
        }

        let expected: Vec<_> = (1..MAX_SERVERS as u16).chain([200]).collect();
        assert_eq!(fixture.merge_ports(0, &[200]), expected);
    }
}

//! The findings that `doctor` reports: their severity levels, causes and remedies.

use std::fmt;

use serde::Serialize;
use strum::VariantArray;

/// The width of the level column in the text output.
const LEVEL_WIDTH: usize = 8;

/// The severity of a finding. The variant names are documented JSON values.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Level {
    Ok,
    /// Clients are served, but the operator should investigate.
    Warning,
    /// Makes `doctor` exit with code 1.
    #[strum(to_string = "FAULT")]
    Fault,
}

/// The type of a finding. The variant names are documented JSON values.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::VariantArray)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// No problem: the node replies in time.
    Answers,
    NoSrvRecords,
    DnsFailure,
    MisnamedTarget,
    TargetWithoutAddress,
    WrongIdInDns,
    DuplicateId,
    NotInDns,
    NodeDown,
    /// The node's HTTP port accepts connections, but the process does not respond.
    NodeHung,
    NotServing,
    /// The node may lack a peer's counts, and decides only retransmitted requests.
    Cold,
    UdpBlocked,
    /// The node is up and does not reply, and no status shows why.
    NoReply,
    /// The node replies over UDP, but its `/status` is unavailable.
    NoStatus,
    KeyUnknownToNode,
    KeyUnknownToFleet,
    /// The node has the key's ID with another secret or auth method.
    KeyDiffers,
    /// A node lacks a key that another node has.
    KeySetsDiffer,
    /// One key belongs to different tenants on different nodes.
    TenantsDiffer,
    ClockSkew,
    SlowRoundTrip,
    /// The node is shedding load, or requests expire in its queue.
    Overloaded,
    NoPeers,
    PeerUnreachable,
    SecretsDiffer,
    ProtocolsDiffer,
    ReleasesDiffer,
    ReloadFailed,
    /// The tenant has `grant_all` set.
    GrantsAll,
    QuotaFull,
}

/// One result of a check. The field names are those of the JSON output.
#[derive(Serialize)]
pub struct Finding {
    pub level: Level,
    pub cause: Cause,
    text: String,
    remedy: Option<&'static str>,
}

impl Finding {
    pub fn new(level: Level, cause: Cause, text: String) -> Self {
        Self {
            level,
            cause,
            text,
            remedy: get_remedy(cause),
        }
    }

    pub fn fault(cause: Cause, text: String) -> Self {
        Self::new(Level::Fault, cause, text)
    }

    pub fn warning(cause: Cause, text: String) -> Self {
        Self::new(Level::Warning, cause, text)
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:LEVEL_WIDTH$} {}", self.level, self.text)?;
        if let Some(remedy) = self.remedy {
            write!(formatter, "\n{:LEVEL_WIDTH$} {remedy}", "")?;
        }
        Ok(())
    }
}

/// Returns the remedy of every cause that has one.
pub fn list_remedies() -> Vec<&'static str> {
    Cause::VARIANTS
        .iter()
        .copied()
        .filter_map(get_remedy)
        .collect()
}

fn get_remedy(cause: Cause) -> Option<&'static str> {
    let remedy = match cause {
        Cause::Answers => return None,
        Cause::NoSrvRecords => {
            "Check the domain name, then publish the records that `r-ctl dns` prints."
        }
        Cause::DnsFailure => {
            "Check the name server in RCLIENT_DNS_SERVER or /etc/resolv.conf, and any server that \
             it forwards this domain to."
        }
        Cause::MisnamedTarget | Cause::WrongIdInDns => {
            "Name each SRV target s-<server ID>. `r-ctl dns --server ADDR` queries a node and \
             prints its records."
        }
        Cause::TargetWithoutAddress => "Add the target's A record, or remove its SRV record.",
        Cause::DuplicateId => {
            "Set a unique `server_id` on one of the nodes, restart it, and publish the records \
             that `r-ctl dns` prints."
        }
        Cause::NotInDns => "Publish the node's records with `r-ctl dns`, or stop the node.",
        Cause::NodeDown => {
            "Start the node (`systemctl start r-server`), and check its `listen` setting and the \
             firewall. If it is decommissioned, remove it from DNS and the other nodes' `peer`."
        }
        Cause::NodeHung => "Check for swapping or a suspended machine, then restart the node.",
        Cause::NotServing => {
            "Wait a few seconds. If the state persists, `journalctl -u r-server` shows what the \
             node is waiting for."
        }
        Cause::Cold => {
            "Start the node's unreachable peers, or allow TCP to them. If they are decommissioned, \
             remove them from DNS and `peer`, stop the node, delete `peers` in its state \
             directory, and start it."
        }
        Cause::UdpBlocked => "Allow UDP to and from this port in every firewall.",
        Cause::NoReply => {
            "The node may lack the key or be catching up, or UDP may be blocked. To learn which, \
             set its `http` to an address that this host can reach, or pass --http-port, and run \
             `r-ctl doctor` again."
        }
        Cause::NoStatus => {
            "Set the node's `http` to an address that this host can reach, or pass --http-port."
        }
        Cause::KeyUnknownToNode => {
            "Copy the keys file to this node, then run `systemctl reload r-server` there."
        }
        Cause::KeyUnknownToFleet => {
            "Check that RATELIMITLY_AUTH_KEY is a key for this fleet. If it is, add it to every \
             node's keys file and run `systemctl reload r-server`."
        }
        Cause::KeyDiffers => {
            "In the node's keys file, replace the key that has this ID with the clients' key, \
             then run `systemctl reload r-server`."
        }
        Cause::KeySetsDiffer => {
            "Copy one keys file to every node, then run `systemctl reload r-server`."
        }
        Cause::TenantsDiffer => {
            "Write the key's line as `KEY RIGHT_TENANT from=WRONG_TENANT` in every node's keys \
             file, then run `systemctl reload r-server`."
        }
        Cause::ClockSkew => "Enable NTP on both hosts; `timedatectl` shows whether it is active.",
        Cause::SlowRoundTrip => {
            "Run a fleet closer to these clients, or set their retransmission unit \
             (RCLIENT_UNIT_MS, or `Policy::unit`) to twice the round-trip time."
        }
        Cause::Overloaded => {
            "Find the caller that causes the load, give every node more cores, or move a tenant to \
             another fleet."
        }
        Cause::NoPeers => "Set the same `fleet_secret` on every node, and set `peer` or `domain`.",
        Cause::PeerUnreachable => {
            "Allow TCP between the nodes, on the same port number as their UDP listeners."
        }
        Cause::SecretsDiffer => {
            "Copy one fleet secret file to every node, then run `systemctl reload r-server`."
        }
        Cause::ProtocolsDiffer | Cause::ReleasesDiffer => {
            "Install the same release on every node, one node at a time."
        }
        Cause::ReloadFailed => "Fix the file, then run `systemctl reload r-server`.",
        Cause::GrantsAll => {
            "After the incident, remove `tenant.NAME.grant_all` from the node's config file, and \
             reload."
        }
        Cause::QuotaFull => {
            "Raise `tenant.NAME.buckets`, `tenant.NAME.trackers` or `tenant.NAME.labels` in the \
             node's config file, and reload."
        }
    };
    Some(remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_output_aligns_the_level_text_and_remedy() {
        let healthy = Finding::new(Level::Ok, Cause::Answers, "text".into());
        assert_eq!(healthy.to_string(), "ok       text");

        let fault = Finding::fault(Cause::ReloadFailed, "text".into());
        let expected = format!("FAULT    text\n         {}", fault.remedy.unwrap());
        assert_eq!(fault.to_string(), expected);
    }
}

//! The receive path: validates replies, and selects the one that decides a request.

use std::net::SocketAddr;
use std::time::Duration;

use r_wire::{COLD_REPLY_TIMESTAMP_MS, Dialect, Header, NativeReply, Receipt, Reply, ServerId};

use super::backoff::BudgetMode;
use super::state::Dispatcher;

/// Why a received datagram does not count toward any decision.
enum DropReason {
    /// No pending request awaits a reply with this ID from this server.
    Late,
    /// It is malformed, fails authentication, is from an unknown server or has the wrong blocks.
    Invalid,
    /// It answers a query for heavy hitters, which the statistics omit.
    Query,
}

impl Dispatcher {
    /// Handles one datagram received from `source`, decrypting it in place.
    pub fn handle_datagram(&mut self, now: Duration, source: SocketAddr, datagram: &mut [u8]) {
        match self.process_reply(now, source, datagram) {
            Ok(()) => self.stats.replies += 1,
            Err(DropReason::Late) => self.stats.late_replies += 1,
            Err(DropReason::Invalid) => self.stats.rejected_replies += 1,
            Err(DropReason::Query) => {}
        }
    }

    fn process_reply(
        &mut self,
        now: Duration,
        source: SocketAddr,
        datagram: &mut [u8],
    ) -> Result<(), DropReason> {
        // Validate the reply. Until it is authenticated, only the socket timeout changes.
        let header = Header::decode(datagram).map_err(|_| DropReason::Invalid)?;
        let server_id = ServerId(header.sender);
        let server_index = self
            .servers
            .find_sender(server_id, source)
            .ok_or(DropReason::Invalid)?;
        self.servers.clear_socket_deadline(server_index);
        let server_bit = 1 << server_index;
        let is_cold = header.timestamp_ms == COLD_REPLY_TIMESTAMP_MS;
        let Some(request) = self
            .pending
            .get_mut(header.request_id)
            .filter(|request| request.awaited_servers & server_bit != 0)
        else {
            match self.receive_query_reply(header.request_id, server_id, datagram) {
                Some(true) => {
                    self.servers.record_sender(server_index, server_id, source);
                    return Err(DropReason::Query);
                }
                Some(false) => return Err(DropReason::Invalid),
                None => {}
            }

            // A late reply is decrypted only if it can distinguish a slow server from a dead one.
            let is_distance_sample = self.distance_detector.awaits_reply(header.request_id);
            if (is_distance_sample || self.servers.is_liveness_unknown(server_index))
                && let Ok(pdu) = self.outgoing.credential().open(datagram)
                && (Reply::decode(self.dialect, pdu).is_ok()
                    || NativeReply::decode(pdu).is_ok()
                    || Receipt::decode(pdu).is_ok())
            {
                self.servers.record_liveness(server_index, is_cold);
                if is_distance_sample {
                    self.distance_detector.record_late_reply(now);
                }
            }
            return Err(DropReason::Late);
        };
        let pdu = self
            .outgoing
            .credential()
            .open(datagram)
            .map_err(|_| DropReason::Invalid)?;
        // A server that was replaced by an older one answers a native PDU as an empty request of
        // dialect B, whatever the dialect of the key.
        if Reply::decode(Dialect::B, pdu)
            .is_ok_and(|reply| reply.guards.is_empty() && reply.resources.is_empty())
        {
            self.servers.record_native_option(server_index, false);
        }
        if !request.is_valid_reply(self.dialect, pdu) {
            return Err(DropReason::Invalid);
        }

        // Update the server's responsiveness, and note a request for a new source port.
        let is_first_round = request.phase_index == 0;
        let on_time_sequence = is_first_round.then_some(request.sequence_number);
        self.servers
            .record_reply(server_index, server_id, source, on_time_sequence, is_cold);
        if let Ok(reply) = Reply::decode(self.dialect, pdu) {
            self.servers
                .record_native_option(server_index, reply.options.native);
        } else if NativeReply::decode(pdu).is_ok() {
            self.servers.record_native_option(server_index, true);
        }
        self.is_outage_suspected = false;
        self.distance_detector.record_timely_reply();
        if !header.keep_port && now >= self.keep_port_until {
            self.is_port_change_requested = true;
            self.keep_port_until = now + self.policy.horizon();
        }

        // Decide the request, unless a server that outranks the best reply may still reply in time.
        request.awaited_servers &= !server_bit;
        request.update_best_reply(server_id, is_cold, pdu);
        let awaited_servers = request.awaited_servers;
        let is_last_phase = request.phase_index + 1 == self.phases.len();
        if let Some(best_reply) = &request.best_reply {
            let (awaits_warm_server, rivals) = if request.is_best_reply_cold {
                let warm_servers = self.servers.select_warm_servers(now);
                (awaited_servers & warm_servers != 0, awaited_servers)
            } else {
                (false, awaited_servers & !self.servers.select_cold_servers())
            };
            let awaits_older_server = is_first_round
                && self.servers.has_older_server(
                    rivals,
                    best_reply.server,
                    self.policy.always_wait_for_oldest,
                );
            if !awaits_warm_server
                && !awaits_older_server
                && (awaited_servers == 0 || !self.try_hold_grant(now, header.request_id))
            {
                self.complete_with_best_reply(header.request_id);
                if is_last_phase {
                    // A completion is normally sent when the phase ends. This phase ends at the
                    // horizon, when the servers' cached replies expire, so it is sent now.
                    self.queue_completion(header.request_id, BudgetMode::Limited);
                }
            }
        }

        self.record_queue_delay(now, header.request_id, server_index, server_id, is_cold);
        if awaited_servers == 0 {
            self.pending.remove(header.request_id);
        }
        Ok(())
    }
}

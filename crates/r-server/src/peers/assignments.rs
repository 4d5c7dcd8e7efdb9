//! The transfer of key assignments, which opens a link's connection.
//!
//! It precedes every synchronization, so a node that has lost its state learns the tenant of each
//! key before it serves.

use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};
use tokio::task::spawn_blocking;

use super::channel::{Channel, ChannelError};
use crate::credentials::KeyStore;
use crate::storage::Assignments;

/// The number of assignments in one message.
const BATCH_SIZE: usize = 8192;
/// An encoded assignment has fewer than 300 bytes.
const MAX_BATCH_BYTES: usize = 300 * BATCH_SIZE;

/// The initiator's first message.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    /// The address at which the responder should connect to the initiator.
    pub callback_address: SocketAddr,
    /// The initiator's incarnation, if it requests the responder's assignments. Release 0.1.0 ends
    /// the message before this field.
    #[serde(deserialize_with = "deserialize_trailing_field")]
    pub requester_incarnation: Option<u64>,
}

fn deserialize_trailing_field<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<u64>, D::Error> {
    Ok(Option::deserialize(deserializer).unwrap_or_default())
}

/// One message of the transfer. `A` is [`Assignments`], or a borrowed form of it.
#[derive(Serialize, Deserialize)]
struct Batch<A> {
    assignments: A,
    is_last: bool,
}

/// Sends every assignment, or none if `is_own_connection`: a node must not confirm its own.
pub async fn send_assignments(
    channel: &mut Channel,
    key_store: Arc<KeyStore>,
    is_own_connection: bool,
) -> Result<(), ChannelError> {
    let assignments = match is_own_connection {
        true => Arc::default(),
        false => run_blocking(move || key_store.get_assignments()).await?,
    };

    let mut remaining = assignments.iter();
    loop {
        // postcard encodes a list of pairs like a map.
        let assignments: Vec<_> = remaining.by_ref().take(BATCH_SIZE).collect();
        let is_last = remaining.len() == 0;
        let batch = Batch {
            assignments,
            is_last,
        };
        channel.send(&batch).await?;
        if is_last {
            return Ok(());
        }
    }
}

/// Receives the peer's assignments, and merges them into `key_store`.
pub async fn receive_assignments(
    channel: &mut Channel,
    key_store: &Arc<KeyStore>,
) -> Result<(), ChannelError> {
    loop {
        let batch: Batch<Assignments> = channel.receive(MAX_BATCH_BYTES).await?;
        let key_store = key_store.clone();
        run_blocking(move || key_store.merge_peer_assignments(batch.assignments)).await?;
        if batch.is_last {
            return Ok(());
        }
    }
}

async fn run_blocking<T: Send + 'static>(
    task: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<T> {
    Ok(spawn_blocking(task).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greeting_is_compatible_with_the_released_first_message() {
        let callback_address: SocketAddr = "127.0.0.1:7454".parse().unwrap();

        let released_bytes = postcard::to_vec(&callback_address).unwrap();
        let greeting: Greeting = postcard::from_bytes(&released_bytes).unwrap();
        assert_eq!(greeting.callback_address, callback_address);
        assert_eq!(greeting.requester_incarnation, None);

        let greeting = Greeting {
            callback_address,
            requester_incarnation: Some(7),
        };
        let bytes = postcard::to_vec(&greeting).unwrap();
        assert_eq!(bytes, [&released_bytes[..], &[1, 7]].concat());
    }
}

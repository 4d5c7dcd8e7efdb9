//! An encrypted, authenticated stream of messages between two nodes.
//!
//! A *frame* is one Noise message with a `u16` length prefix. A *message* is a postcard value,
//! sent as one or more frames. `docs/internals/formats.md` specifies the protocol.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use r_fleet::ConnectionFailure;
use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::{Builder, HandshakeState, TransportState};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::credentials::FleetSecret;

/// The version of everything that follows the handshake.
pub const PROTOCOL_VERSION: u16 = 1;

/// The bit of the handshake's feature byte for a node that can send its key assignments.
const FEATURE_ASSIGNMENTS: u8 = 1;

const NOISE_PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const NOISE_PROLOGUE: &[u8] = b"r-server peer";
const LENGTH_PREFIX_BYTES: usize = 2;
const AUTH_TAG_BYTES: usize = 16;
const MAX_FRAME_BYTES: usize = u16::MAX as usize;
const MAX_PLAINTEXT_BYTES: usize = MAX_FRAME_BYTES - AUTH_TAG_BYTES;
/// Bounds what an unauthenticated client can make this node read, unless it replays a handshake.
const MAX_HANDSHAKE_BYTES: usize = 256;
/// The limit on a request or a callback address, each of which is a few bytes.
pub const MAX_REQUEST_BYTES: usize = MAX_PLAINTEXT_BYTES;

/// Why a channel could not be opened, or broke.
#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    #[error("the peer does not share a fleet secret with this node")]
    SecretMismatch,
    #[error("the peer does not share a fleet secret with this node, and has no state yet")]
    SecretMismatchWithEmptyNode,
    #[error("the peer uses protocol version {0}, but this node uses version {PROTOCOL_VERSION}")]
    VersionMismatch(u16),
    #[error("the peer did not respond before the timeout")]
    Timeout(#[from] tokio::time::error::Elapsed),
    #[error("the peer sent an invalid message")]
    InvalidMessage,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl ChannelError {
    /// Classifies this error for [`r_fleet::Link::handle_failure`].
    pub fn to_failure(&self) -> ConnectionFailure {
        match self {
            Self::SecretMismatchWithEmptyNode => ConnectionFailure::RejectedByEmptyNode,
            Self::SecretMismatch | Self::VersionMismatch(_) => ConnectionFailure::Rejected,
            Self::Timeout(_) | Self::InvalidMessage | Self::Io(_) => ConnectionFailure::Unreachable,
        }
    }
}

impl From<snow::Error> for ChannelError {
    fn from(_: snow::Error) -> Self {
        Self::InvalidMessage
    }
}

type Result<T, E = ChannelError> = std::result::Result<T, E>;

/// A connection that has completed the handshake.
pub struct Channel {
    frames: FrameStream,
    transport: TransportState,
    secret: FleetSecret,
    peer_features: u8,
}

/// The payload of the peer's handshake frame.
struct HandshakePayload {
    version: u16,
    /// Zero for release 0.1.0, whose payload ends before it.
    features: u8,
}

impl Channel {
    /// Connects to `address`, trying each of `secrets` on a new connection until one is accepted.
    /// `io_timeout` bounds each connect, read and write, for the life of the channel.
    pub async fn connect(
        address: SocketAddr,
        secrets: &[FleetSecret],
        io_timeout: Duration,
    ) -> Result<Self> {
        let mut last_rejection = ChannelError::SecretMismatch;
        for secret in secrets {
            let stream = timeout(io_timeout, TcpStream::connect(address)).await??;
            let mut frames = FrameStream::new(stream, io_timeout)?;
            let mut handshake = create_noise_builder(secret)?.build_initiator()?;
            frames.write_handshake(&mut handshake).await?;

            match frames.read_frame(MAX_HANDSHAKE_BYTES).await {
                Ok([]) => last_rejection = ChannelError::SecretMismatchWithEmptyNode,
                Ok(response) => {
                    let payload = decrypt_handshake(&mut handshake, response)?;
                    return Self::from_handshake(frames, handshake, payload, secret);
                }
                Err(ChannelError::Io(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    last_rejection = ChannelError::SecretMismatch;
                }
                Err(error) => return Err(error),
            }
        }
        Err(last_rejection)
    }

    /// Responds to the handshake on `stream`, if it uses one of `secrets`.
    ///
    /// Otherwise nothing is sent, except that an empty node sends a zero-length frame. Without it,
    /// two empty nodes with different secrets would each wait forever for the other's state. The
    /// frame is not authenticated, but an attacker who can forge it can also make the peer look
    /// unreachable, which has the same effect.
    pub async fn accept(
        stream: TcpStream,
        secrets: &[FleetSecret],
        is_empty_node: impl FnOnce() -> bool,
        io_timeout: Duration,
    ) -> Result<Self> {
        let mut frames = FrameStream::new(stream, io_timeout)?;
        let first_frame = frames.read_frame(MAX_HANDSHAKE_BYTES).await?;
        let accepted = secrets.iter().find_map(|secret| {
            let mut handshake = create_noise_builder(secret).ok()?.build_responder().ok()?;
            let payload = decrypt_handshake(&mut handshake, first_frame).ok()?;
            Some((handshake, payload, secret))
        });

        let Some((mut handshake, payload, secret)) = accepted else {
            if is_empty_node() {
                frames.write_frame(0, |_| Ok(0)).await?;
            }
            return Err(ChannelError::SecretMismatch);
        };
        frames.write_handshake(&mut handshake).await?;
        Self::from_handshake(frames, handshake, payload, secret)
    }

    /// The secret that authenticated this channel.
    pub fn secret(&self) -> &FleetSecret {
        &self.secret
    }

    /// Whether the peer responds to a request for its key assignments.
    pub fn peer_has_assignments(&self) -> bool {
        self.peer_features & FEATURE_ASSIGNMENTS != 0
    }

    /// Sends `message`. A frame shorter than `MAX_FRAME_BYTES` marks its end, so one with no
    /// plaintext follows if the message fills its last frame exactly.
    pub async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let plaintext = postcard::to_vec(message).map_err(|_| ChannelError::InvalidMessage)?;
        let terminator = plaintext
            .len()
            .is_multiple_of(MAX_PLAINTEXT_BYTES)
            .then_some(&[][..]);

        for fragment in plaintext.chunks(MAX_PLAINTEXT_BYTES).chain(terminator) {
            self.frames
                .write_frame(fragment.len() + AUTH_TAG_BYTES, |output| {
                    self.transport.write_message(fragment, output)
                })
                .await?;
        }
        Ok(())
    }

    /// Receives one message of up to `max_bytes`, rounded up to a whole frame.
    pub async fn receive<T: DeserializeOwned>(&mut self, max_bytes: usize) -> Result<T> {
        let mut plaintext = Vec::new();
        while plaintext.len() < max_bytes {
            let frame = self.frames.read_frame(MAX_FRAME_BYTES).await?;
            let offset = plaintext.len();
            plaintext.resize(offset + frame.len(), 0);
            let length = self
                .transport
                .read_message(frame, &mut plaintext[offset..])?;
            plaintext.truncate(offset + length);

            if frame.len() < MAX_FRAME_BYTES {
                return postcard::from_bytes(&plaintext).map_err(|_| ChannelError::InvalidMessage);
            }
        }
        Err(ChannelError::InvalidMessage)
    }

    fn from_handshake(
        frames: FrameStream,
        handshake: HandshakeState,
        payload: HandshakePayload,
        secret: &FleetSecret,
    ) -> Result<Self> {
        if payload.version != PROTOCOL_VERSION {
            return Err(ChannelError::VersionMismatch(payload.version));
        }
        Ok(Self {
            frames,
            transport: handshake.into_transport_mode()?,
            secret: secret.clone(),
            peer_features: payload.features,
        })
    }
}

/// A TCP stream of length-prefixed frames.
struct FrameStream {
    stream: BufReader<TcpStream>,
    io_timeout: Duration,
    buffer: Vec<u8>,
}

impl FrameStream {
    fn new(stream: TcpStream, io_timeout: Duration) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self {
            stream: BufReader::new(stream),
            io_timeout,
            buffer: Vec::new(),
        })
    }

    async fn read_frame(&mut self, max_bytes: usize) -> Result<&[u8]> {
        timeout(self.io_timeout, async {
            let length = usize::from(self.stream.read_u16_le().await?);
            if length > max_bytes {
                return Err(ChannelError::InvalidMessage);
            }
            self.buffer.resize(length, 0);
            self.stream.read_exact(&mut self.buffer).await?;
            Ok(&self.buffer[..])
        })
        .await?
    }

    /// Sends one frame. `encrypt` writes it to a buffer of `max_bytes`, and returns its length.
    async fn write_frame(
        &mut self,
        max_bytes: usize,
        encrypt: impl FnOnce(&mut [u8]) -> Result<usize, snow::Error>,
    ) -> Result<()> {
        self.buffer.resize(LENGTH_PREFIX_BYTES + max_bytes, 0);
        let (prefix, frame) = self.buffer.split_at_mut(LENGTH_PREFIX_BYTES);
        let length = encrypt(frame)?;
        prefix.copy_from_slice(&(length as u16).to_le_bytes());

        let bytes = &self.buffer[..LENGTH_PREFIX_BYTES + length];
        timeout(self.io_timeout, self.stream.write_all(bytes)).await??;
        Ok(())
    }

    /// Sends this side's handshake frame, whose payload is `PROTOCOL_VERSION` and the features.
    async fn write_handshake(&mut self, handshake: &mut HandshakeState) -> Result<()> {
        let [low_byte, high_byte] = PROTOCOL_VERSION.to_le_bytes();
        self.write_frame(MAX_HANDSHAKE_BYTES, |output| {
            handshake.write_message(&[low_byte, high_byte, FEATURE_ASSIGNMENTS], output)
        })
        .await
    }
}

fn create_noise_builder(secret: &FleetSecret) -> Result<Builder<'_>> {
    Ok(Builder::new(NOISE_PATTERN.parse()?)
        .prologue(NOISE_PROLOGUE)?
        .psk(0, secret)?)
}

/// Authenticates the peer's handshake `frame`, and returns its payload.
fn decrypt_handshake(handshake: &mut HandshakeState, frame: &[u8]) -> Result<HandshakePayload> {
    let mut payload = [0; MAX_HANDSHAKE_BYTES];
    let length = handshake.read_message(frame, &mut payload)?;
    Ok(HandshakePayload {
        version: u16::from_le_bytes([payload[0], payload[1]]),
        features: payload[..length].get(2).copied().unwrap_or(0),
    })
}

//! The datagram header, and sealing and opening with both auth methods.

use std::ops::Range;

use r_wire::{
    AuthMethod, Credential, Header, MAX_DATAGRAM_BYTES, NonceSequence, OpenError, RequestId,
};

use crate::fixtures::{AUTH_METHODS, SECRET, build_key, encode_to_vec};

const HEADER: Header = Header {
    sender: 7,
    request_id: RequestId([9; 16]),
    timestamp_ms: 1_790_000_000_000,
    keep_port: false,
};
const HEADER_BYTES: usize = 40;
const NONCE_RANGE: Range<usize> = 44..56;
const PDU: &[u8] = b"the bytes of some PDU";

fn build_credential(auth: AuthMethod) -> Credential {
    Credential::new(&build_key(auth, SECRET))
}

fn seal_datagram(auth: AuthMethod, pdu: &[u8]) -> Vec<u8> {
    let mut nonces = NonceSequence::random();
    encode_to_vec(|out| build_credential(auth).seal(&HEADER, pdu, &mut nonces, out))
}

#[test]
fn maximum_pdu_produces_a_maximum_size_datagram() {
    for auth in AUTH_METHODS {
        let credential = build_credential(auth);
        let pdu = vec![5; credential.max_pdu_bytes()];
        let mut datagram = seal_datagram(auth, &pdu);

        assert_eq!(datagram.len(), MAX_DATAGRAM_BYTES);
        assert_eq!(Header::decode(&datagram), Ok(HEADER));
        assert!(Header::decode(&[&datagram[..], &[0]].concat()).is_err());
        assert_eq!(credential.open(&mut datagram), Ok(&pdu[..]));
    }
}

#[test]
fn seal_appends_to_the_buffer() {
    for auth in AUTH_METHODS {
        let credential = build_credential(auth);
        let mut buffer = b"prefix".to_vec();
        credential.seal(&HEADER, PDU, &mut NonceSequence::random(), &mut buffer);

        let (prefix, datagram) = buffer.split_at_mut(6);
        assert_eq!(prefix, b"prefix");
        assert_eq!(credential.open(datagram), Ok(PDU));
    }
}

#[test]
fn aes_authenticates_every_byte() {
    let credential = build_credential(AuthMethod::Aes);
    let datagram = seal_datagram(AuthMethod::Aes, PDU);

    for offset in 0..datagram.len() {
        let mut truncated = datagram[..offset].to_vec();
        assert!(credential.open(&mut truncated).is_err(), "length {offset}");

        let mut corrupted = datagram.clone();
        corrupted[offset] ^= 1;
        assert!(credential.open(&mut corrupted).is_err(), "byte {offset}");
    }
}

#[test]
fn open_rejects_the_wrong_secret() {
    let mut wrong_secret = SECRET;
    wrong_secret[31] ^= 1;

    for auth in AUTH_METHODS {
        let credential = Credential::new(&build_key(auth, wrong_secret));
        let error = credential.open(&mut seal_datagram(auth, PDU)).unwrap_err();
        assert_eq!(error, OpenError::NotAuthentic);
    }
}

#[test]
fn open_rejects_the_wrong_auth_type() {
    const NO_AUTH_SECTION: [u8; 4] = [0x4E, 0x41, 4, 0];

    for (auth, other_auth) in [
        (AuthMethod::Aes, AuthMethod::Cookie),
        (AuthMethod::Cookie, AuthMethod::Aes),
    ] {
        let header = &seal_datagram(auth, PDU)[..HEADER_BYTES];
        let unauthenticated = [header, &NO_AUTH_SECTION, &[0; 80]].concat();

        for mut datagram in [unauthenticated, seal_datagram(other_auth, PDU)] {
            let error = build_credential(auth).open(&mut datagram).unwrap_err();
            assert_eq!(error, OpenError::WrongAuthType);
        }
    }
}

#[test]
fn invalid_or_truncated_header_is_rejected() {
    let valid = seal_datagram(AuthMethod::Aes, PDU);
    for (field, offset) in [("magic", 0), ("size", 2), ("management flag", 37)] {
        let mut datagram = valid.clone();
        datagram[offset] ^= 1;
        assert!(Header::decode(&datagram).is_err(), "{field}");
    }

    assert!(Header::decode(&valid[..HEADER_BYTES - 1]).is_err());
}

#[test]
fn nonce_sequences_start_at_random_values() {
    let first = seal_datagram(AuthMethod::Aes, PDU);
    let second = seal_datagram(AuthMethod::Aes, PDU);
    assert_ne!(first[NONCE_RANGE], second[NONCE_RANGE]);
}

#[test]
fn nonce_sequence_increments_and_wraps() {
    let credential = build_credential(AuthMethod::Aes);
    let mut nonces = NonceSequence::starting_at([255; 12]);

    for expected in [[255; 12], [0; 12], [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]] {
        let datagram = encode_to_vec(|out| credential.seal(&HEADER, PDU, &mut nonces, out));
        assert_eq!(datagram[NONCE_RANGE], expected);
    }
}

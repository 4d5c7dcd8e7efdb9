//! Making nodes send each reply as its own packet.
//!
//! A node sends consecutive replies to one socket as one GSO batch. A real fleet has many clients,
//! so it pays for a packet for almost every reply, but a load from one core has few sockets. With
//! GSO, the nodes would be several times faster than in production, and than the load.

use std::env::consts::ARCH;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Makes `setsockopt(UDP_SEGMENT)` fail as on a kernel without GSO, for the current thread and the
/// processes that it starts. It cannot be undone.
pub fn disable_gso() {
    let match_argument = |index, value: libc::c_int| {
        SeccompCondition::new(
            index,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::Eq,
            value as u64,
        )
        .unwrap()
    };
    let conditions = vec![
        match_argument(1, libc::SOL_UDP),
        match_argument(2, libc::UDP_SEGMENT),
    ];
    let filter = SeccompFilter::new(
        [(
            libc::SYS_setsockopt,
            vec![SeccompRule::new(conditions).unwrap()],
        )]
        .into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::ENOPROTOOPT as u32),
        ARCH.try_into().unwrap(),
    );
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    seccompiler::apply_filter(&program).expect("the kernel needs seccomp filters");
}

//! Tests of the rules and the limiter, against an in-process engine on virtual time.

mod addresses;
mod cors;
mod explain;
mod explain_matching;
mod fixture;
mod forwarding;
mod key_names;
mod keys;
mod loading;
mod matching;
mod modes;
mod periods;
mod plans;
mod properties;
mod refusals;
mod route_aliases;
mod selection;

//! The Rust, Python, Node and PHP libraries.

mod conformance;
mod node;
mod php;
mod python;
mod rust;
mod scenarios;

pub fn list_trials() -> Vec<libtest_mimic::Trial> {
    [
        conformance::list_trials(),
        node::list_trials(),
        php::list_trials(),
        python::list_trials(),
        rust::list_trials(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

//! The shared settings that one process declares, and the rules for withdrawing a declaration.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Name, Policy};

/// Hosts may have different configs at the same path, so a new host replaces another as the
/// publisher only after an absence that is longer than a restart.
const REPLACEMENT_DELAY: Duration = Duration::from_mins(2);

/// A config file overrides worker announcements. Otherwise the newer declaration takes precedence.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeclarationKind {
    /// The announcement of one pool's program.
    Worker {
        pool: Name,
        program: String,
    },
    Workflows,
    Config,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Declaration {
    pub kind: DeclarationKind,
    pub host: String,
    /// No earlier process on `host` had published, as when each container has a new host name.
    pub is_new_host: bool,
    /// The path of the config file, or empty.
    pub config_path: String,
    pub policy: Policy,
    /// The schedules of a config, or the handlers of a worker.
    pub names: BTreeSet<Name>,
}

impl Declaration {
    /// Whether a process that has published `self` replaces it with `newer`.
    pub fn has_same_source(&self, newer: &Self) -> bool {
        use DeclarationKind::Worker;
        match (&self.kind, &newer.kind) {
            (Worker { pool, .. }, Worker { pool: newer_pool, .. }) => pool == newer_pool,
            (kind, newer_kind) => kind == newer_kind,
        }
    }

    /// The components of `config_path`, without the ID of a deploy tool's `releases/ID` directory.
    fn list_path_components(&self) -> impl Iterator<Item = &str> {
        let parents = [""].into_iter().chain(self.config_path.split('/'));
        self.config_path
            .split('/')
            .zip(parents)
            .filter(|(name, parent)| *parent != "releases" || name.ends_with(".toml"))
            .map(|(name, _)| name)
    }

    /// Whether `newer` withdraws `self`, whose process was last seen `absence` ago.
    pub fn is_superseded_by(&self, newer: &Self, absence: Duration) -> bool {
        // A worker's path may change with each deploy, so it is also recognized by its handlers.
        let is_worker = |kind: &DeclarationKind| matches!(kind, DeclarationKind::Worker { .. });
        let has_same_handlers = is_worker(&self.kind)
            && is_worker(&newer.kind)
            && self.policy.list_configured_handlers().all(|handler| newer.names.contains(handler));
        let is_same_publisher =
            self.host == newer.host || (newer.is_new_host && absence >= REPLACEMENT_DELAY);
        is_same_publisher
            && (has_same_handlers
                || self.kind == newer.kind
                    && self.list_path_components().eq(newer.list_path_components()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_declaration(host: &str, is_new_host: bool, config_path: &str) -> Declaration {
        let (host, config_path) = (host.into(), config_path.into());
        Declaration {
            kind: DeclarationKind::Config,
            host,
            is_new_host,
            config_path,
            policy: Policy::default(),
            names: BTreeSet::new(),
        }
    }

    #[test]
    fn supersedes_declaration_from_another_host_only_as_replacement() {
        let [first, second] = ["/srv/releases/1/app.toml", "/srv/releases/2/app.toml"]
            .map(|path| build_declaration("a", false, path));
        assert!(first.is_superseded_by(&second, Duration::ZERO));
        let old = build_declaration("a", true, "/app.toml");
        for (host, is_new_host, path, absence_seconds, expected) in [
            ("a", false, "/app.toml", 0, true),
            ("a", false, "/other.toml", 9999, false),
            ("b", true, "/app.toml", 10, false),
            ("b", true, "/app.toml", 120, true),
            ("b", false, "/app.toml", 9999, false),
        ] {
            let (newer, absence) =
                (build_declaration(host, is_new_host, path), Duration::from_secs(absence_seconds));
            assert_eq!(old.is_superseded_by(&newer, absence), expected, "{newer:?} {absence:?}");
        }
    }
}

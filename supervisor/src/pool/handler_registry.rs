//! A worker's handlers, and the effective settings of each.

use std::collections::BTreeMap;

use shiftboss_shared::model::{Name, Settings};

use super::types::PoolSettings;

type Handlers = BTreeMap<Name, Settings>;

#[derive(Debug, Default)]
pub(super) struct HandlerRegistry {
    handlers: Handlers,
    defaults: Settings,
    /// True if the worker announced no handler list, in which case it receives every job.
    accepts_all: bool,
}

/// Returns `announced`, with each handler's settings overridden by its section of the config.
pub(super) fn apply_overrides(pool: &PoolSettings, announced: &Handlers) -> Handlers {
    let merge = |name, base: &Settings| match pool.handlers.get(name) {
        Some(section) => section.with_fallback(base),
        None => base.clone(),
    };
    announced.iter().map(|(name, base)| (name.clone(), merge(name, base))).collect()
}

impl HandlerRegistry {
    pub(super) fn new(pool: &PoolSettings, announced: Option<&Handlers>) -> Self {
        let merged = apply_overrides(pool, announced.unwrap_or(&pool.handlers)).into_iter();
        let handlers =
            merged.map(|(name, base)| (name, base.with_fallback(&pool.defaults))).collect();
        Self { handlers, defaults: pool.defaults.clone(), accepts_all: announced.is_none() }
    }

    /// Returns `None` if the worker cannot run `handler`.
    pub(super) fn get(&self, handler: &Name) -> Option<&Settings> {
        self.handlers.get(handler).or(self.accepts_all.then_some(&self.defaults))
    }

    pub(super) fn get_settings(&self, handler: &Name) -> &Settings {
        self.handlers.get(handler).unwrap_or(&self.defaults)
    }

    pub(super) fn list_handlers(&self) -> Option<Vec<Name>> {
        (!self.accepts_all).then(|| self.handlers.keys().cloned().collect())
    }
}

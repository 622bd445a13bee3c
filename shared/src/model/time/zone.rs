//! Time zone lookup. The host's tzdata takes precedence, and the database that is bundled in the
//! binary supplies each zone that the host lacks.

use jiff::tz::{self, TimeZone, TimeZoneDatabase};

use crate::model::Invalid;

/// Runs `lookup` on the host's database and, if that fails, on the bundled one.
pub(super) fn search_databases<T>(
    lookup: impl Fn(&TimeZoneDatabase) -> Result<T, jiff::Error>,
) -> Result<T, jiff::Error> {
    lookup(tz::db()).or_else(|_| lookup(&TimeZoneDatabase::bundled()))
}

pub(in crate::model) fn find_time_zone(name: &str) -> Result<TimeZone, Invalid> {
    let time_zone = search_databases(|database| database.get(name));
    time_zone.ok().filter(|time_zone| !time_zone.is_unknown()).ok_or_else(|| {
        Invalid(format!("{name:?} is not a known time zone; write it like Europe/Berlin"))
    })
}

/// The zone of `TZ`, else of `/etc/localtime`, else UTC. Fails if `TZ` names an unknown zone.
pub(super) fn find_local_time_zone() -> Result<TimeZone, Invalid> {
    search_databases(TimeZoneDatabase::try_system).or_else(|_| match std::env::var_os("TZ") {
        // `TZ=:/etc/localtime` selects the default, which a container may not have.
        Some(name) if !name.as_encoded_bytes().ends_with(b"/etc/localtime") => Err(Invalid(
            format!("TZ={name:?} is not a known time zone; write it like Europe/Berlin"),
        )),
        _ => Ok(TimeZone::UTC),
    })
}

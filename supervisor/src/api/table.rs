//! The table of all operations, from which the HTTP routes, OpenAPI paths and MCP tools derive.

use std::{pin::Pin, sync::LazyLock};

use schemars::{Schema, SchemaGenerator};
use shiftboss_shared::operations::Result;

use super::fields::{Fields, build_schema};
use super::operation::{Call, Operation, Route};
use super::stream::{ReplyStream, StreamedOperation};
use super::{admin, dlq, instances, jobs, monitoring, queues, schedules, workflows};

type ReplyFuture<'a> = Pin<Box<dyn Future<Output = Result<ReplyStream>> + 'a>>;

pub(crate) struct Entry {
    pub(crate) route: Route,
    pub(crate) request_schema: Schema,
    pub(crate) build_reply_schema: fn(&mut SchemaGenerator) -> Schema,
    run: for<'a> fn(&'a Schema, Fields, &'a Call<'a>) -> ReplyFuture<'a>,
}

impl Entry {
    fn new<T: Operation>() -> Self {
        Self {
            route: T::ROUTE,
            request_schema: build_schema::<T>(),
            build_reply_schema: SchemaGenerator::subschema_for::<T::Reply>,
            run: |schema, fields, call| {
                Box::pin(async move {
                    let request: T = fields.deserialize_request(schema)?;
                    Ok(ReplyStream::from_reply(&request.run(call).await?))
                })
            },
        }
    }

    fn new_streamed<T: StreamedOperation>() -> Self {
        Self {
            run: |schema, fields, call| {
                Box::pin(
                    async move { fields.deserialize_request::<T>(schema)?.open_stream(call).await },
                )
            },
            ..Self::new::<T>()
        }
    }

    pub(crate) fn get_description(&self) -> String {
        let description = self.request_schema.as_value()["description"].as_str();
        description.unwrap_or_default().replace('\n', " ")
    }

    pub(crate) async fn run_operation(
        &self,
        fields: Fields,
        call: &Call<'_>,
    ) -> Result<ReplyStream> {
        self.route.check_access(call.grant)?;
        (self.run)(&self.request_schema, fields, call).await
    }
}

pub(crate) fn get_entries() -> &'static [Entry] {
    static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
        vec![
            Entry::new::<jobs::Dispatch>(),
            Entry::new::<jobs::DispatchMany>(),
            Entry::new_streamed::<jobs::List>(),
            Entry::new_streamed::<jobs::Inspect>(),
            Entry::new::<jobs::Attempts>(),
            Entry::new::<jobs::Retry>(),
            Entry::new::<jobs::Cancel>(),
            Entry::new::<jobs::Bury>(),
            Entry::new::<jobs::Delete>(),
            Entry::new::<jobs::Purge>(),
            Entry::new::<queues::Status>(),
            Entry::new::<queues::List>(),
            Entry::new::<queues::Pause>(),
            Entry::new::<queues::Resume>(),
            Entry::new::<queues::Clear>(),
            Entry::new::<queues::Remove>(),
            Entry::new::<dlq::Summary>(),
            Entry::new::<dlq::List>(),
            Entry::new::<dlq::Redrive>(),
            Entry::new::<dlq::Purge>(),
            Entry::new::<dlq::RetryBuried>(),
            Entry::new::<monitoring::Log>(),
            Entry::new::<monitoring::PurgeLog>(),
            Entry::new::<monitoring::Audit>(),
            Entry::new::<monitoring::Metrics>(),
            Entry::new::<monitoring::Throughput>(),
            Entry::new::<schedules::List>(),
            Entry::new::<schedules::Add>(),
            Entry::new::<schedules::Pause>(),
            Entry::new::<schedules::Resume>(),
            Entry::new::<schedules::Remove>(),
            Entry::new::<workflows::Start>(),
            Entry::new::<workflows::List>(),
            Entry::new::<workflows::Status>(),
            Entry::new::<workflows::Signal>(),
            Entry::new::<workflows::Pause>(),
            Entry::new::<workflows::Resume>(),
            Entry::new::<workflows::Retry>(),
            Entry::new::<workflows::Cancel>(),
            Entry::new::<workflows::Rewind>(),
            Entry::new::<workflows::Timeline>(),
            Entry::new::<workflows::StateAt>(),
            Entry::new_streamed::<workflows::Artifacts>(),
            Entry::new::<workflows::GetArtifact>(),
            Entry::new::<workflows::PutArtifact>(),
            Entry::new::<workflows::Fork>(),
            Entry::new_streamed::<workflows::Export>(),
            Entry::new::<workflows::Replay>(),
            Entry::new::<instances::Instances>(),
            Entry::new::<instances::Instance>(),
            Entry::new::<instances::RemoveInstance>(),
            Entry::new::<instances::Reload>(),
            Entry::new::<instances::Recover>(),
            Entry::new::<admin::Webhooks>(),
            Entry::new::<admin::AddWebhook>(),
            Entry::new::<admin::RemoveWebhook>(),
            Entry::new::<admin::Tokens>(),
            Entry::new::<admin::AddToken>(),
            Entry::new::<admin::RemoveToken>(),
        ]
    });
    &ENTRIES
}

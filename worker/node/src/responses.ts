// Encodes job responses as protocol lines.

import { describeError } from "./errors.js";
import { getDelaySeconds, type Job, PermanentError, RetryLater, Snooze } from "./job.js";
import { stringifyJson, stringifyBoundedJson } from "./json.js";
import { convertJob } from "./options.js";

/** Encodes `done`, with `result_error` instead of a `result` that cannot be encoded. */
export function encodeDone(seq: number, job: Job, result: unknown): string {
  let line = `{"type":"done","seq":${String(seq)}`;
  if (result !== undefined) line += `,${encodeResultField(result)}`;
  if (job.followUps.length > 0)
    line += `,"dispatch":${stringifyJson(job.followUps.map(convertJob))}`;
  if (job.artifacts) line += `,"artifacts":${stringifyJson(job.artifacts)}`;
  return `${line}}\n`;
}

function encodeResultField(result: unknown): string {
  try {
    return `"result":${stringifyBoundedJson(result, "the result")}`;
  } catch (cause) {
    const error = { type: "invalid_result", message: describeError(cause).message };
    return `"result_error":${stringifyJson(error)}`;
  }
}

export function encodeFailure(seq: number, thrown: unknown): string {
  if (thrown instanceof Snooze) {
    return `${stringifyJson({ type: "snooze", seq, seconds: getDelaySeconds(thrown.delay) })}\n`;
  }
  const error = describeError(thrown);
  const retry = !(thrown instanceof PermanentError);
  const delay = thrown instanceof RetryLater ? getDelaySeconds(thrown.delay) : undefined;
  return `${stringifyJson({ type: "fail", seq, error, retry, retry_in: delay })}\n`;
}

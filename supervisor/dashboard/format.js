// Display formatting of numbers, durations and identifiers.

export const formatNumber = (value) => value.toLocaleString("en");
export const formatCompactNumber = (value) => value.toLocaleString("en", { notation: "compact" });
export const formatCount = (value, noun) =>
  `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
export const formatLabel = (name) => name.replaceAll("_", " ");
export const describeSkippedJobs = (jobCount) =>
  jobCount > 0
    ? `, and skipped ${formatCount(jobCount, "job")} that could no longer be changed`
    : "";
export const sumBy = (items, getValue) => items.reduce((total, item) => total + getValue(item), 0);

export function formatDuration(seconds) {
  if (seconds == null) return "";
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800
    ? `${Number((seconds / 3600).toFixed(1))} h`
    : `${Math.round(seconds / 86400)} d`;
}

export function formatBytes(size) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${Number((size / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export const formatTime = (time) =>
  new Date(time).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit" });

export const truncateText = (text, maxLength) =>
  text.length > maxLength ? `${text.slice(0, maxLength)}…` : text;

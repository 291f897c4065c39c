// Numbers, sizes and times for people.

export const count = (n, noun, plural = `${noun}s`) => `${n.toLocaleString("en")} ${n === 1 ? noun : plural}`;

export const shortId = (id) => id.slice(0, 8);

export function number(value) {
  if (!Number.isFinite(value)) return String(value ?? "–");
  if (Number.isInteger(value) && Math.abs(value) < 1e9) return String(value);
  const isExtreme = Math.abs(value) < 1e-3 || Math.abs(value) >= 1e6;
  return isExtreme ? Number(value.toPrecision(3)).toExponential() : String(Number(value.toPrecision(4)));
}

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(Math.max(size, 1)) / 3), 4);
  return power ? `${(size / 1000 ** power).toFixed(1)} ${"kMGT"[power - 1]}B` : `${size} B`;
}

export function duration(seconds) {
  const whole = Math.max(Math.round(seconds), 0);
  if (whole < 60) return `${whole}s`;
  if (whole < 3600) return `${Math.floor(whole / 60)}m ${whole % 60}s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)}h ${Math.floor((whole % 3600) / 60)}m`;
  return `${Math.floor(whole / 86400)}d ${Math.floor((whole % 86400) / 3600)}h`;
}

/** Until now, if there is no end. */
export const secondsBetween = (start, end) => ((end ? Date.parse(end) : Date.now()) - Date.parse(start)) / 1000;

export function ago(time) {
  const seconds = secondsBetween(time);
  return seconds < 60 ? "just now" : `${duration(seconds).split(" ")[0]} ago`;
}

export const dateTime = (time) =>
  new Date(time).toLocaleString(undefined, {
    month: "short",
    day: "numeric",
    hour: "2-digit",
    minute: "2-digit",
    second: "2-digit",
    hourCycle: "h23",
  });

/** Trainers write Python's `timedelta`: "0:01:05.25" or "1 day, 2:03:04". Other text is shown as it is. */
export function timeLeft(eta) {
  const parts = eta.match(/^(?:(\d+) days?, )?(\d+):(\d+):([\d.]+)$/);
  return parts ? duration((parts[1] ?? 0) * 86400 + parts[2] * 3600 + parts[3] * 60 + Number(parts[4])) : eta;
}

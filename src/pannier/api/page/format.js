// Numbers and times as people read them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const tenths = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const dated = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "medium" });

export const count = whole.format;
export const rate = (value) => (value < 100 ? tenths : whole).format(value);
export const moment = dated.format;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);

export function size(bytes) {
  const power = Math.max(
    0,
    UNITS.findLastIndex((_, index) => Math.abs(bytes) >= 1024 ** index),
  );
  return `${tenths.format(bytes / 1024 ** power)} ${UNITS[power]}`;
}

export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  const hours = Math.round(seconds / 3600);
  if (seconds < 90) return `${count(Math.max(seconds, 0))} s`;
  if (minutes < 90) return `${minutes} min`;
  if (hours < 24) return `${Math.floor(minutes / 60)} h${minutes % 60 ? ` ${minutes % 60} min` : ""}`;
  return `${plural(Math.floor(hours / 24), "day")}${hours % 24 ? ` ${hours % 24} h` : ""}`;
}

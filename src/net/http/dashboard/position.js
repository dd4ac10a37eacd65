// Times and positions as people type them. Times are local, as the pages show them.

import { brokerNow } from "./api.js";

const LOCAL_TIME =
  /^(?:(\d{4})-(\d\d?)-(\d\d?))?[T ]*(?:(\d\d?):(\d\d)(?::(\d\d)(?:\.(\d{1,3})\d*)?)?)?(Z|[+-]\d\d:\d\d)?$/i;
const AGE = /^(?:(\d+)w)?(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m)?(?:(\d+)s)?$/;
const AGE_UNITS_MS = [604_800_000, 86_400_000, 3_600_000, 60_000, 1000];
const NOT_A_TIME = /^(earliest|latest|(last-)?\d+)$/;

/** @param {number} instant */
export const iso = (instant) => new Date(instant).toISOString();

/**
 * Reads a date, a time of day, both, or an age. A time of day alone is the last time that the clock showed it.
 * @param {string} typed
 * @param {number} [now]
 * @returns {number} unix milliseconds
 */
export function readTime(typed, now = brokerNow()) {
  const text = typed.trim();
  const age = text.match(AGE)?.slice(1);
  if (text && age)
    return Math.max(0, now - age.reduce((sum, part, at) => sum + Number(part ?? 0) * AGE_UNITS_MS[at], 0));

  const [, year, month, day, hour, minute = 0, second = 0, fraction = "", zone] = text.match(LOCAL_TIME) ?? [];
  if (!year && (!hour || zone))
    throw new Error(`${text} is not a time. Try 16:57, 2026-12-29, both, or an age such as 15m.`);
  const today = new Date(now);
  const date = year ? [year, Number(month) - 1, day] : [today.getFullYear(), today.getMonth(), today.getDate()];
  const [y, m, d, h, min, s] = [...date, hour ?? 0, minute, second].map(Number);
  const ms = Number(fraction.padEnd(3, "0"));
  // Dates roll over, so that 31 February would be in March.
  const utc = new Date(Date.UTC(y, m, d, h, min, s, ms));
  const exists = y >= 1970 && utc.getUTCMonth() === m && utc.getUTCDate() === d && min < 60 && s < 60;
  const local = new Date(y, m, d, h, min, s, ms);
  const instant = zone ? Date.parse(utc.toISOString().slice(0, -1) + zone.toUpperCase()) : local.getTime();
  // Nor does the hour exist that summer time skips.
  if (!exists || Number.isNaN(instant) || (!zone && hour && local.getHours() !== h)) {
    throw new Error(`There is no such time as ${text}.`);
  }
  return !year && instant > now ? local.setDate(d - 1) : instant;
}

/**
 * Reads a time, or any other position that a replay takes, and gives it as the broker takes it.
 * @param {string} typed
 */
export function readPosition(typed) {
  return NOT_A_TIME.test(typed.trim()) ? typed.trim() : iso(readTime(typed));
}

export const POSITIONS = "earliest, latest, an offset, a time such as 16:57, an age such as 15m, or last-50.";

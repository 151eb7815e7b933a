// A colour for each of any number of runs. Pure.

const THEMED = 8; // style.css has these, for each theme.
const GOLDEN_ANGLE = 137.508; // Each new hue falls in the widest gap that the others leave.
const LIGHTNESS = [0.42, 0.5, 0.58]; // Visible on both themes.

/** A CSS value: a variable of style.css, or six hex digits. */
export function runColor(place) {
  if (place < THEMED) return `var(--run-${place})`;
  const hue = (place * GOLDEN_ANGLE) % 360;
  const light = LIGHTNESS[place % LIGHTNESS.length];
  const channel = (offset) => {
    const sector = (offset + hue / 30) % 12;
    const side = Math.max(-1, Math.min(sector - 3, 9 - sector, 1));
    return hexByte(light - 0.62 * Math.min(light, 1 - light) * side);
  };
  return `#${[0, 8, 4].map(channel).join("")}`;
}

export const faded = (hex, alpha) => hex + hexByte(alpha);

const hexByte = (share) =>
  Math.round(255 * share)
    .toString(16)
    .padStart(2, "0");

// The page's one tooltip.

import { byId, fill } from "./dom.js";

const GAP_PX = 16;
const EDGE_PX = 4;

/**
 * Shows `content` beside a place in the window. With `below`, it goes under that height instead,
 * or else above the place, so that it is clear of the finger. Its buttons can then be pressed.
 */
export function showTooltip(content, { x, y, below }) {
  const tooltip = byId("tooltip");
  fill(tooltip, content);
  tooltip.hidden = false;
  tooltip.classList.toggle("pinned", below !== undefined);
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const { clientWidth, clientHeight } = document.documentElement;
  const beside = x + GAP_PX + width < clientWidth ? x + GAP_PX : x - GAP_PX - width;
  const under = below + height < clientHeight ? below : y - EDGE_PX - height;
  const [left, top] = below === undefined ? [beside, y + GAP_PX] : [x - width / 2, under];
  const within = (start, room) => Math.max(EDGE_PX, Math.min(start, room - EDGE_PX));
  tooltip.style.left = `${scrollX + within(left, clientWidth - width)}px`;
  tooltip.style.top = `${scrollY + within(top, clientHeight - height)}px`;
}

export const hideTooltip = () => (byId("tooltip").hidden = true);

/** Has a screen reader say what the tooltip shows first. */
export const announceTooltip = () =>
  (byId("spoken").textContent = byId("tooltip").firstChild.innerText);

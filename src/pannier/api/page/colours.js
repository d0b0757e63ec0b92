// Gives each loaded model a colour that no other loaded model has, and that it keeps while it stays loaded.

const GOLDEN_ANGLE = 137.5; // each further hue falls in the widest gap

const places = new Map();

export function colourOnly(labels) {
  for (const label of places.keys()) if (!labels.includes(label)) places.delete(label);
  for (const label of new Set(labels).difference(places)) {
    const taken = new Set(places.values());
    let place = 0;
    while (taken.has(place)) place += 1;
    places.set(label, place);
  }
}

export function colour(label) {
  const place = places.get(label);
  return `oklch(${[0.62, 0.74, 0.52][Math.floor(place / 5) % 3]} 0.13 ${(255 + place * GOLDEN_ANGLE) % 360})`;
}

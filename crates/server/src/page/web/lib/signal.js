// Lets a module tell those above it of a change.

export function signal() {
  const listeners = [];
  return {
    listen: (listener) => listeners.push(listener),
    emit: (...values) => listeners.forEach((listener) => listener(...values)),
  };
}

// How numbers and spans are written.

export const number = (value) => Math.round(value).toLocaleString("en");

export const percent = (share) => `${Math.ceil(share * 100)}%`;

export const count = (amount, one, many = `${one}s`) => `${number(amount)} ${amount === 1 ? one : many}`;

export const range = ([start, end]) => `${start}:${end}`;

/** "a", "a, b", or "a, b, c and 57 more". */
export const some = (names) =>
  names.length > 4 ? `${names.slice(0, 3).join(", ")} and ${names.length - 3} more` : names.join(", ");

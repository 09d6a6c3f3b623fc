// The route is stored in the URL's fragment, so that a link reproduces the view:
// a `tab` or a text to `find`, the page `after` or `before` a settlement, and the `id` that is open.

export const parseRoute = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const buildLink = (route) => `#${new URLSearchParams(Object.entries(route).filter(([, value]) => value))}`;

//! Nobody is judged before what it has sent is read, nor while it waits for the broker.

//! Twenty gate servers race to create one guild's chat room, with scripts that also run on Redis.
//!
//! Start `caddis`, then run `cargo run --example room-scripts [HOST:PORT]`.

mod race;

fn main() -> race::Result<()> {
    let address = std::env::args().nth(1);
    let address = address.as_deref().unwrap_or("localhost:1883");
    let (host, port) = address.rsplit_once(':').ok_or("expected HOST:PORT")?;
    race::run(host, port.parse()?, &mut std::io::stdout())
}

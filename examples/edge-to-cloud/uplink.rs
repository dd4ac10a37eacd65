//! The network between the edge and the cloud: a relay that can be cut.

use std::io;
use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub struct Uplink {
    pub address: SocketAddr,
    is_cut: watch::Sender<bool>,
}

impl Uplink {
    pub async fn to(cloud: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let (is_cut, watcher) = watch::channel(false);
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let mut watcher = watcher.clone();
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        _ = watcher.wait_for(|&is_cut| is_cut) => {}
                        _ = relay(near, cloud) => {}
                    }
                });
            }
        });
        Ok(Self { address, is_cut })
    }

    /// While it is cut, every connection is closed.
    pub fn set_cut(&self, is_cut: bool) {
        self.is_cut.send_replace(is_cut);
    }
}

async fn relay(mut near: TcpStream, cloud: SocketAddr) -> io::Result<(u64, u64)> {
    let mut far = TcpStream::connect(cloud).await?;
    tokio::io::copy_bidirectional(&mut near, &mut far).await
}

//! A private certificate authority.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

pub struct Pki {
    /// The path of the authority's certificate, in PEM.
    pub ca: String,
    issuer: CertifiedIssuer<'static, KeyPair>,
    dir: TempDir,
}

/// The paths of a certificate and its key, in PEM. They last as long as their [`Pki`].
pub struct Identity {
    pub cert: String,
    pub key: String,
}

impl Pki {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, "test authority");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let dir = TempDir::new().unwrap();
        let ca = save(&dir, "ca.crt", &issuer.pem());
        Self { ca, issuer, dir }
    }

    /// A certificate for `name`, `localhost` and 127.0.0.1, good for a server or a client.
    pub fn issue(&self, name: &str) -> Identity {
        let names = [name, "localhost", "127.0.0.1"].map(String::from);
        let mut params = CertificateParams::new(names).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        // By default Envoy takes no other curve.
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let cert = params.signed_by(&key, &self.issuer).unwrap();
        Identity {
            cert: save(&self.dir, &format!("{name}.crt"), &cert.pem()),
            key: save(&self.dir, &format!("{name}.key"), &key.serialize_pem()),
        }
    }
}

fn save(dir: &TempDir, name: &str, pem: &str) -> String {
    let path = dir.path().join(name);
    fs::write(&path, pem).unwrap();
    path.display().to_string()
}

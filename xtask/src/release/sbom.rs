//! The software bill of materials of one target's package, in CycloneDX 1.5.

use serde_json::{Value, json};

use super::components::{Component, Components};
use crate::archive::Archive;

/// It has no timestamp, and its serial number follows from the package, so it is as reproducible as that is.
pub fn document(version: &str, components: &Components, payload: &Archive) -> Value {
    let files =
        payload.files().map(|(path, blob)| json!({"type": "file", "name": path, "hashes": hashes(&blob.sha256)}));
    let tool = |(name, version): &(&str, String)| json!({"type": "application", "name": name, "version": version});
    let edges = components.all.iter().map(|(reference, component)| {
        json!({"ref": reference, "dependsOn": Vec::from_iter(component.source.iter().flat_map(|source| &source.uses))})
    });
    let id = payload.key();
    json!({
        "$schema": "http://cyclonedx.org/schema/bom-1.5.schema.json",
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "serialNumber": format!("urn:uuid:{}-{}-5{}-8{}-{}", &id[..8], &id[8..12], &id[13..16], &id[17..20], &id[20..32]),
        "version": 1,
        "metadata": {
            "component": {
                "type": "application",
                "bom-ref": "kiln",
                "name": "kiln",
                "version": version,
                "licenses": [{"expression": env!("CARGO_PKG_LICENSE")}],
                "properties": [{"name": "kiln:target", "value": components.target.to_string()}],
                "components": Vec::from_iter(files),
            },
            "tools": {"components": Vec::from_iter(components.compilers.iter().map(tool))},
        },
        "components": Vec::from_iter(components.all.iter().map(|(reference, component)| library(reference, component))),
        "dependencies": Vec::from_iter([json!({"ref": "kiln", "dependsOn": components.direct})].into_iter().chain(edges)),
    })
}

fn library(reference: &str, Component { name, licence, website, source, .. }: &Component) -> Value {
    let mut library = json!({
        "type": "library",
        "bom-ref": reference,
        "name": name,
        "licenses": [{"expression": licence}],
        "externalReferences": Vec::from_iter(website.iter().map(|url| json!({"type": "website", "url": url}))),
    });
    if let Some(source) = source {
        library["version"] = json!(source.version);
        library["purl"] = json!(reference);
        library["hashes"] = source.sha256.as_deref().map_or(json!([]), hashes);
    }
    library
}

fn hashes(sha256: &str) -> Value {
    json!([{"alg": "SHA-256", "content": sha256}])
}

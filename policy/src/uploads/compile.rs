//! Checks `[upload]`, `[scan]` and `[artifacts]`, and fills in their defaults.

use std::time::Duration;

use outgate_secrets::CustomRule;

use super::table::{ArtifactsTable, DestinationTable, ScanTable, UploadTable};
use super::{
    Artifacts, Bucket, BucketLogin, DEFAULT_KIND, DestinationKind, FileType, Kind, ReleaseDestination, Scan,
    Uploads, WebIdentity,
};
use crate::compile::{Compiler, check_name, size};
use crate::error::suggest;
use crate::file::{Spanned, Text};
use crate::{Diagnostic, Size, Target};

pub(crate) fn uploads(table: UploadTable, compiler: &mut Compiler) -> Result<Uploads, Diagnostic> {
    let names: Vec<&str> = match &table.kinds {
        None => vec![DEFAULT_KIND, "diffs", "downloads"],
        Some(listed) => {
            let names: Vec<_> = listed.get_ref().iter().map(|name| name.0.0.as_str()).collect();
            let is_repeated = |(position, name)| names[..position].contains(name);
            // Under that name, `GET /why` would also be a listing.
            if names.is_empty() || names.contains(&"why") || names.iter().enumerate().any(is_repeated) {
                let fix =
                    "list each kind once, under any name but \"why\"; to refuse uploads, remove the table";
                return Err(Diagnostic::error(listed.span(), "these can't be the kinds", fix));
            }
            names
        }
    };
    let mut used = table.types_by_kind.keys().chain(table.auto_release.keys());
    if let Some(unknown) = used.find(|name| !names.contains(&name.get_ref().as_str())) {
        let message = format!("{:?} is not one of this table's `kinds`", unknown.get_ref());
        return Err(Diagnostic::error(unknown.span(), message, suggest(unknown.get_ref(), &names)));
    }

    if let Some(stray) = table.approval.iter().find(|kind| !table.auto_release.contains_key(kind)) {
        let fix = format!("give it a destination, as in auto_release = {{ {} = \"NAME\" }}", stray.get_ref());
        return Err(Diagnostic::error(stray.span(), "nothing of this kind is released by the policy", fix));
    }

    let for_all = table.types.iter().map(|types| (types.span(), types.get_ref()));
    let mut lists = for_all.chain(table.types_by_kind.iter().map(|(kind, types)| (kind.span(), types)));
    if let Some((span, _)) = lists.find(|(_, types)| types.is_empty()) {
        return Err(Diagnostic::error(span, "this list is empty", "list what is allowed, or remove the key"));
    }
    let max_total = size(table.max_total, Size::mib(1024));
    if let Some(max_file) = table.max_file.as_ref().filter(|max_file| max_file.get_ref().0 > max_total) {
        let message = format!("no file can be this large, since max_total is {max_total}");
        compiler.warnings.push(Diagnostic::warning(max_file.span(), message, "raise max_total too"));
    }

    let listed = |types: &Vec<Text<FileType>>| types.iter().map(|known| known.0).collect();
    let kind = |name: &&str| {
        let own_types = table.types_by_kind.iter().find(|(kind, _)| kind.get_ref() == name);
        let release = table.auto_release.iter().find(|(kind, _)| kind.get_ref() == name);
        Ok(Kind {
            name: (*name).to_owned(),
            types: own_types
                .map(|(_, types)| types)
                .or(table.types.as_ref().map(Spanned::get_ref))
                .map(listed),
            needs_approval: table.approval.iter().any(|kind| kind.get_ref() == name),
            auto_release: release
                .map(|(_, release_destination)| {
                    named_release_destination(release_destination, &compiler.release_destinations)
                })
                .transpose()?,
        })
    };
    Ok(Uploads {
        kinds: names.iter().map(kind).collect::<Result<_, _>>()?,
        max_file: size(table.max_file.map(Spanned::into_inner), Size::mib(100)),
        max_total,
        max_files: table.max_files.unwrap_or(1000),
        part_timeout: table.part_timeout.map_or(Duration::from_secs(3600), |timeout| timeout.0.0),
        sets_aws_variables: table.aws_variables.unwrap_or(true),
    })
}

fn named_release_destination(
    name: &Spanned<String>,
    release_destinations: &[ReleaseDestination],
) -> Result<ReleaseDestination, Diagnostic> {
    release_destinations
        .iter()
        .find(|release_destination| release_destination.name == *name.get_ref())
        .cloned()
        .ok_or_else(|| {
            let message = format!("there is no [artifacts.destinations.{}] table", name.get_ref());
            Diagnostic::error(
                name.span(),
                message,
                no_such_release_destination(name.get_ref(), release_destinations),
            )
        })
}

pub(super) fn no_such_release_destination(name: &str, release_destinations: &[ReleaseDestination]) -> String {
    match Vec::from_iter(
        release_destinations.iter().map(|release_destination| release_destination.name.as_str()),
    )[..]
    {
        [] => "add a table under [artifacts.destinations], with a `folder` or a `bucket`".to_owned(),
        ref known => suggest(name, known),
    }
}

/// Also returns a rule for each of its patterns.
pub(crate) fn scan(table: ScanTable) -> Result<(Scan, Vec<CustomRule>), Diagnostic> {
    table.patterns.keys().try_for_each(|name| check_name(name, "pattern"))?;
    let rules =
        table.patterns.into_iter().map(|(name, pattern)| CustomRule::pattern(name.get_ref(), pattern.0.0));
    let scan = Scan {
        clamd: table.clamd.map(|clamd| clamd.0),
        max_expanded: table.max_expanded.map(|size| size.0),
        max_depth: table.max_depth.map_or(12, u32::from),
        timeout: table.timeout.map_or(Duration::from_secs(600), |timeout| timeout.0.0),
    };
    Ok((scan, rules.collect()))
}

pub(crate) fn artifacts(table: ArtifactsTable, compiler: &Compiler) -> Result<Artifacts, Diagnostic> {
    let release_destination = |(name, table): (Spanned<String>, DestinationTable)| {
        check_name(&name, "destination")?;
        Ok(ReleaseDestination { place: place(&name, table, compiler)?, name: name.into_inner() })
    };
    Ok(Artifacts {
        max_disk: table.max_disk.map(|size| size.0),
        retention: table.retention.map(|retention| retention.0.0),
        release_destinations: table
            .destinations
            .into_iter()
            .map(release_destination)
            .collect::<Result<_, _>>()?,
    })
}

fn place(
    name: &Spanned<String>,
    table: DestinationTable,
    compiler: &Compiler,
) -> Result<DestinationKind, Diagnostic> {
    let DestinationTable {
        folder,
        endpoint,
        bucket,
        prefix,
        region,
        access_key,
        secret_key,
        session_token,
        web_identity_token,
        role_arn,
        sts_endpoint,
    } = table;
    let wrong = || {
        let fix = "give `folder` alone, or `endpoint` and `bucket` with either `access_key` and `secret_key`, \
                   or `web_identity_token` and `role_arn`";
        Diagnostic::error(name.span(), "a destination is either a folder or a bucket with its keys", fix)
    };
    let has_keys = access_key.is_some() || secret_key.is_some() || session_token.is_some();
    let has_identity = web_identity_token.is_some() || role_arn.is_some() || sts_endpoint.is_some();
    let has_options = prefix.is_some() || region.is_some() || has_keys || has_identity;
    let (endpoint, bucket) = match (folder, endpoint, bucket) {
        (Some(folder), None, None) if !has_options => return Ok(DestinationKind::Folder(folder)),
        (None, Some(endpoint), Some(bucket)) => (endpoint.0.0, bucket.0.0),
        _ => return Err(wrong()),
    };
    let region = region.map_or("us-east-1".to_owned(), |region| region.0.0);
    let credential = |name: Spanned<String>| compiler.credential(&name).cloned();
    let login = match (access_key.zip(secret_key), web_identity_token.zip(role_arn)) {
        (Some((access_key, secret_key)), None) if !has_identity => BucketLogin::Keys {
            access_key: credential(access_key)?,
            secret_key: credential(secret_key)?.into(),
            session_token: session_token.map(credential).transpose()?.map(Box::new),
        },
        (None, Some((token, role_arn))) if !has_keys => {
            let sts = sts_endpoint.map_or_else(|| usual_sts(&endpoint, &region), |sts| sts.0.0);
            BucketLogin::WebIdentity(WebIdentity { token: credential(token)?, role_arn, sts })
        }
        _ => return Err(wrong()),
    };
    let prefix = prefix.map(|prefix| prefix.0.0).unwrap_or_default();
    let Target { scheme, destination: endpoint, .. } = endpoint;
    Ok(DestinationKind::Bucket(Box::new(Bucket { scheme, endpoint, name: bucket, prefix, region, login })))
}

/// AWS has STS on hosts of its own. MinIO and Ceph serve it beside S3.
fn usual_sts(endpoint: &Target, region: &str) -> Target {
    let host = endpoint.destination.host.to_string();
    let domain = [".amazonaws.com", ".amazonaws.com.cn"].into_iter().find(|domain| host.ends_with(domain));
    let of_aws = domain.and_then(|domain| Target::parse(&format!("https://sts.{region}{domain}")).ok());
    of_aws.unwrap_or_else(|| endpoint.clone())
}

#!/bin/sh
# Creates the certificates of the TLS tests in the working directory, as NAME.pem and NAME.key.
# NAME.pem holds the certificate and then its intermediate CAs.
set -eu
umask 077
key_options="-newkey ec -pkeyopt ec_paramgen_curve:P-256"
authority="basicConstraints=critical,CA:TRUE"
server="subjectAltName=IP:127.0.0.1"
clock=
printf '[req]\ndistinguished_name=name\n[name]\n' > empty.cnf

# Usage: create_certificate NAME COMMON_NAME ISSUER [EXTENSION...]. An ISSUER of "self" makes it self-signed,
# and no extension makes it X.509 v1.
create_certificate() {
    name=$1 subject=/CN=$2 issuer=$3
    shift 3
    signer="-CA $issuer.pem -CAkey $issuer.key"
    [ "$issuer" != self ] || signer=
    # From 3.2, OpenSSL writes v3 unless `-x509v1` is given.
    version=$(if [ $# -eq 0 ] && openssl req -help 2>&1 | grep -q x509v1; then echo -x509v1; fi)
    extensions=$(for extension; do printf ' -addext %s' "$extension"; done)
    $clock openssl req -config empty.cnf -x509 $version $key_options -nodes -days 2 \
        -subj "$subject" -keyout "$name.key" -out "$name.pem" $signer $extensions
    [ $# -ne 0 ] || openssl x509 -in "$name.pem" -noout -text | grep -q 'Version: 1'
    case $issuer in *intermediate) cat "$issuer.pem" >> "$name.pem" ;; esac
}

# Usage: create_crl NAME ISSUER [REVOKED]. Without a CRL number, the CRL is v1.
create_crl() {
    : > index.txt
    printf '[ca]\ndefault_ca=own\n[own]\ndatabase=index.txt\ndefault_md=sha256\n' > ca.cnf
    if [ "$1" = revoking-v2 ]; then echo 01 > number && echo crlnumber=number >> ca.cnf; fi
    ca="$clock openssl ca -config ca.cnf -cert $2.pem -keyfile $2.key"
    [ -z "${3:-}" ] || $ca -revoke "$3.pem"
    $ca -gencrl -crldays 2 -out "$1.crl"
}

for name in root public other; do create_certificate $name $name self $authority; done
create_certificate impostor root self $authority
create_certificate server server root $server
create_certificate public-server server public $server
create_certificate client cert_user root

key_options="-newkey rsa:2048"
create_certificate self-signed localhost self $authority
create_certificate v1 localhost root
key_options="-newkey ec -pkeyopt ec_paramgen_curve:P-256"
create_certificate v1-root v1-root self
create_certificate under-v1-root localhost v1-root
create_certificate intermediate intermediate root $authority,pathlen:0
create_certificate chained localhost intermediate
create_certificate deep-intermediate deep intermediate $authority
create_certificate too-deep localhost deep-intermediate
create_certificate false-intermediate false root basicConstraints=CA:FALSE
create_certificate under-leaf localhost false-intermediate
create_certificate v1-intermediate v1-intermediate root
create_certificate under-v1-leaf localhost v1-intermediate
create_certificate forged localhost impostor
create_certificate same-name root root
create_certificate client-only localhost root extendedKeyUsage=clientAuth
create_certificate signing-only localhost root keyUsage=cRLSign
create_certificate critical localhost root 1.2.3.4=critical,ASN1:NULL
create_certificate other-name localhost root subjectAltName=DNS:other.test
create_certificate address-name 127.0.0.1 root
create_certificate constrained constrained self $authority 'nameConstraints=critical,permitted;DNS:localhost'
create_certificate permitted localhost constrained subjectAltName=DNS:localhost
create_certificate excluded other.test constrained subjectAltName=DNS:other.test
create_certificate excluded-v1 other.test constrained
create_certificate sha384 sha384 self
openssl req -config empty.cnf -x509 -sha384 -days 2 -subj /CN=sha384 -key sha384.key -out sha384.pem

create_crl empty root
create_crl revoking root server
create_crl revoking-v2 root server
create_crl other other
create_crl forged impostor
cat other.pem root.pem > bundle.pem

clock="faketime -f -10d"
create_certificate expired localhost root
create_certificate expired-root expired-root self $authority
create_crl expired root
clock=
create_certificate under-expired-root server expired-root $server

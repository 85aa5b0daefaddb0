name: Outgate
description: Runs a command with Outgate as its only network, and puts what it did on the job's page
branding: { icon: shield, color: gray-dark }

inputs:
  run:
    description: The command, as a script for bash
    required: true
  policy:
    description: The policy file
    default: outgate.toml
  working-directory:
    description: The folder to run in
    default: .
  flags:
    description: More flags for `outgate run`, separated by spaces or line breaks
    default: ""
  fail-on-refusal:
    description: Whether the step fails if something was refused
    default: "false"
  archive:
    description: The path or https URL of an archive from deploy/release. With none, Outgate is built from this action's source.
    default: ""
  sha256:
    description: The archive's digest, which a URL needs
    default: ""

outputs:
  sandbox:
    description: The sandbox's ID
    value: ${{ steps.run.outputs.sandbox }}
  state:
    description: The state folder, for `outgate --state` in later steps
    value: ${{ steps.run.outputs.state }}
  evidence:
    description: A folder with the receipt, the signed bundle, the report and the public key
    value: ${{ steps.run.outputs.evidence }}

runs:
  using: composite
  # Inputs reach the scripts as variables, so that no text in one is ever read as code.
  steps:
    - name: Install Outgate
      shell: bash
      run: '"$GITHUB_ACTION_PATH/deploy/action/install"'
      env:
        INPUT_ARCHIVE: ${{ inputs.archive }}
        INPUT_SHA256: ${{ inputs.sha256 }}
    - name: Run the command
      id: run
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: '"$GITHUB_ACTION_PATH/deploy/action/run"'
      env:
        INPUT_RUN: ${{ inputs.run }}
        INPUT_POLICY: ${{ inputs.policy }}
        INPUT_FLAGS: ${{ inputs.flags }}
        INPUT_FAIL_ON_REFUSAL: ${{ inputs.fail-on-refusal }}
